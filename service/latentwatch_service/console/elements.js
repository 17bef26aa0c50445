// Elements are built from text nodes only, so record content cannot inject markup.
const SVG = "http://www.w3.org/2000/svg";

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export const byId = (id) => document.getElementById(id);
export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);
export const note = (text) => html("p", { class: "faint" }, text);
export const count = (value) => Math.round(value).toLocaleString("en");
export const assetName = (asset) => (asset === null || asset === "" ? "(no asset)" : String(asset));

export function number(value, digits = 3) {
  if (value === null) return "broken";
  return Math.abs(value) >= 1e7 ? value.toExponential(1) : String(Number(value.toPrecision(digits)));
}

export function table(headings, rows) {
  const row = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));
  return html("table", {}, row("th", headings), ...rows.map((cells) => row("td", cells)));
}

// Rebuild an element only when its content changes, so that focus and open rows survive a refresh.
export function show(id, content, build) {
  const element = byId(id);
  const key = JSON.stringify(content);
  if (element.shown === key) return;
  element.shown = key;
  element.replaceChildren(...build());
}
