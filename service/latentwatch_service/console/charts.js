import { number, svg } from "./elements.js";

const LEFT = 44, RIGHT = 8, TOP = 8, BOTTOM = 20;

const linear = (low, high, from, to) => (value) => from + ((value - low) / (high - low || 1)) * (to - from);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function logarithmic([low, high], from, to) {
  const scale = linear(low, high, from, to);
  return (value) => scale(clamp(Math.log10(value), low, high));
}

function decades([low, high]) {
  const step = Math.ceil((high - low) / 6), ticks = [];
  for (let power = Math.ceil(low); power <= high; power += step) ticks.push(10 ** power);
  return ticks;
}

// The axis range, in powers of ten. It includes the threshold and ignores extreme scores.
export function extent(values, threshold) {
  const middle = Math.log10(threshold || values[0] || 1);
  const powers = values.map((value) => clamp(Math.log10(value), middle - 5, middle + 5));
  return [Math.min(middle, ...powers) - 0.3, Math.max(middle, ...powers) + 0.3];
}

export function drawScores(chart, series, threshold) {
  const { clientWidth: width, clientHeight: height } = chart;
  const points = series.flatMap((one) => one.points);
  const times = points.map(([time]) => time);
  const [first, last] = [Math.min(...times), Math.max(...times)];
  const range = extent(points.map(([, score]) => score), threshold);
  const x = linear(Math.min(first, last - 1), last, LEFT, width - RIGHT), y = logarithmic(range, height - BOTTOM, TOP);
  const horizontalLine = (value, style) => svg("line", { class: style, x1: LEFT, x2: width - RIGHT, y1: y(value), y2: y(value) });
  const timeLabel = (time, anchor) =>
    svg("text", { x: x(time), y: height - 4, "text-anchor": anchor }, new Date(time * 1000).toLocaleTimeString());
  chart.replaceChildren(
    ...decades(range).flatMap((tick) => [
      horizontalLine(tick, "grid"),
      svg("text", { x: LEFT - 6, y: y(tick) + 4, "text-anchor": "end" }, number(tick)),
    ]),
    ...series.flatMap(({ points, hue }) => {
      const path = points.map(([time, score]) => [x(time), y(score)]);
      const [cx, cy] = path.at(-1); // a file sent at once gives only this point
      return [
        svg("path", { class: `series hue-${hue}`, d: `M${path.join("L")}` }),
        svg("circle", { class: `hue-${hue}`, cx, cy, r: 4, fill: "currentColor" }),
      ];
    }),
    horizontalLine(threshold, "limit"),
    svg("text", { x: LEFT + 4, y: y(threshold) - 5 }, `threshold ${number(threshold)}`),
    ...(last > first + 1 ? [timeLabel(first, "start")] : []),
    ...(times.length ? [timeLabel(last, "end")] : []),
  );
}

export function drawHistogram(chart, { histogram, bin_ratio: ratio }, range, threshold, draft) {
  const { clientWidth: width, clientHeight: height } = chart;
  const rows = [-0.3, Math.log10(Math.max(10, ...histogram.map(([, records]) => records)))];
  const x = logarithmic(range, LEFT, width - RIGHT), y = logarithmic(rows, height - BOTTOM, TOP);
  const verticalLine = (value, style) => svg("line", { class: style, x1: x(value), x2: x(value), y1: TOP, y2: height - BOTTOM });
  chart.replaceChildren(
    ...decades(range).flatMap((tick) => [
      verticalLine(tick, "grid"),
      svg("text", { x: x(tick), y: height - 4, "text-anchor": "middle" }, number(tick)),
    ]),
    ...decades(rows).map((tick) => svg("text", { x: LEFT - 6, y: y(tick) + 4, "text-anchor": "end" }, number(tick))),
    ...histogram.map(([edge, records]) =>
      svg("rect", {
        class: edge * Math.sqrt(ratio) > draft ? "alarm" : "calm",
        x: x(edge), width: Math.max(x(edge * ratio) - x(edge), 1),
        y: y(records), height: height - BOTTOM - y(records),
      })),
    verticalLine(threshold, "limit"),
    verticalLine(draft, "draft"),
  );
}

export function scoreAt(chart, range, pointerX) {
  const { left, width } = chart.getBoundingClientRect();
  return 10 ** clamp(linear(LEFT, width - RIGHT, ...range)(pointerX - left), ...range);
}
