import { drawHistogram, drawScores, extent, scoreAt } from "./charts.js";
import { assetName, byId, count, html, note, number, show, table } from "./elements.js";

const REFRESH_MS = 2000, HUES = 6;
let status, live, range, previous;
let draft = null; // the previewed threshold, not yet applied

function askToken(question) {
  const dialog = byId("token-dialog");
  byId("token-question").textContent = question;
  byId("token").value = dialog.returnValue = "";
  dialog.showModal();
  return new Promise((done) => (dialog.onclose = () => done(dialog.returnValue && byId("token").value)));
}

async function request(path, options = {}) {
  const kind = path.startsWith("v1/admin") ? "admin" : "API";
  const url = new URL(path, location.href);
  if (byId("detector").value) url.searchParams.set("detector", byId("detector").value);
  for (let tries = 0; ; tries++) {
    const token = sessionStorage.getItem(kind);
    const reply = await fetch(url, { ...options, headers: token ? { Authorization: `Bearer ${token}` } : {} });
    if (reply.ok) return reply.json();
    const given = reply.status === 401 && (await askToken(`${tries ? "That was not it. " : ""}The ${kind} token`));
    if (!given) throw new Error((await reply.json()).detail);
    sessionStorage.setItem(kind, given.trim());
  }
}

function showError(text) {
  byId("problem").hidden = !text;
  byId("problem").textContent = text ?? "";
}

function showStatistics() {
  const now = { detector: status.detector, at: performance.now() / 1000, scored: status.records_scored };
  const rate = previous?.detector === now.detector ? (now.scored - previous.scored) / (now.at - previous.at) : null;
  previous = now;
  const figures = {
    "Open incidents": count(status.open_incidents),
    "Records a second": rate === null ? "…" : count(Math.max(rate, 0)),
    "Backlog": count(status.backlog),
    "Scored": count(status.records_scored),
    "Flagged": count(status.anomalies),
    [`Model ${status.model.slice(0, 6)}, on`]: status.device.toUpperCase(),
  };
  show("figures", figures, () =>
    Object.entries(figures).map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))));
}

function showScores() {
  const assets = Object.keys(live.series), chosen = byId("asset").value;
  show("asset", [...assets].sort(), () => [
    html("option", { value: "" }, "Most flagged"),
    ...[...assets].sort().map((asset) => new Option(assetName(asset), `=${asset}`, false, chosen === `=${asset}`)),
  ]);
  const picked = byId("asset").value;
  const shown = picked ? [picked.slice(1)] : assets.slice(0, HUES).sort();
  drawScores(byId("scores"), shown.map((asset, hue) => ({ points: live.series[asset], hue })), status.threshold);
  show("legend", shown, () =>
    shown.length ? shown.map((asset, hue) => html("li", { class: `hue-${hue}` }, assetName(asset))) : [note("No records yet.")]);
}

function duration(seconds) {
  const [length, unit] = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]].find(([n]) => seconds >= 2 * n) ?? [1, "s"];
  return `${count(seconds / length)} ${unit}`;
}

function incidentRow(incident, expanded) {
  const { kind, sensors, top_sensors: top, started, peak } = incident;
  const what = kind === "anomaly" ? top[0].name : kind === "silent" ? "silent" : `${sensors.length > 3 ? `${sensors.length} sensors` : sensors.join(", ")} ${kind}`;
  const facts = [
    `from ${typeof started === "string" ? new Date(started).toLocaleString() : started}`,
    incident.state === "closed" && `for ${duration(incident.duration_seconds)}`,
    incident.state === "realarmed" && "re-alarmed",
    peak && (incident.state === "closed" ? `peak ${number(peak)}` : `score ${number(incident.score)}`),
  ];
  const rows = top.filter(({ share }) => share >= 0.01).map((one) => [
    one.name, number(one.value, 5), number(one.expected, 5), `${count(100 * one.share)}%`,
  ]);
  return html("details", expanded ? { open: "" } : {},
    html("summary", {}, html("b", {}, assetName(incident.asset)), `: ${what} `,
      html("span", { class: "faint" }, facts.filter(Boolean).join(", "))),
    rows.length ? table(["Sensor", "Value", "Expected", "Blame"], rows) : note(
      kind === "silent" ? "No usable record arrived." : kind === "stuck" ? "Its reading stopped changing." : "Its readings are being estimated."));
}

function showThreshold() {
  const tried = draft ?? status.threshold, { histogram, bin_ratio: ratio } = live;
  if (draft === null) range = extent(histogram.map(([edge]) => edge), status.threshold);
  drawHistogram(byId("histogram"), live, range, status.threshold, tried);
  Object.assign(byId("slider"), { min: range[0], max: range[1], value: Math.log10(tried) });
  byId("slider").setAttribute("aria-valuetext", number(tried));
  if (document.activeElement !== byId("value")) byId("value").value = number(tried);
  byId("apply").disabled = byId("cancel").disabled = draft === null;
  const above = (edge) => Math.min(Math.max(Math.log((edge * ratio) / tried) / Math.log(ratio), 0), 1);
  const sum = (weight) => histogram.reduce((total, [edge, records]) => total + records * weight(edge), 0);
  byId("preview").textContent =
    `${number(tried)} ${draft === null ? "flags" : "would flag"} about ${count(sum(above))} of the last ${count(sum(() => 1))} records.`;
}

function showDrift({ drift }) {
  show("drift", drift, () => {
    if (!drift) return [note("Too few records to say.")];
    const rows = drift.sensors.map((one) => [one.name, `${count(100 * one.outside)}%`, number(one.shift, 2)]);
    const summary = drift.drifted ? "Live records differ from training." : "Live records look like training.";
    return [
      html("p", {}, `${summary} The usual score is ${number(drift.score_ratio, 2)} times what it was.`),
      ...(rows.length ? [table(["Sensor", "Outside its range", "Shift, in spreads"], rows)] : []),
    ];
  });
}

async function refresh() {
  if (!byId("detector").value) {
    byId("detector").append(...(await request("v1/detectors")).map((name) => new Option(name)));
  }
  status = await request("v1/status");
  const [view, open, recent] = await Promise.all(
    ["v1/live", "v1/incidents/open?limit=50", "v1/incidents?limit=100"].map((path) => request(path)));
  const closed = recent.entries.filter(({ state }) => state === "closed").reverse().slice(0, 10);
  live = view;
  showStatistics();
  showScores();
  showThreshold();
  showDrift(status);
  show("open", open, () => (open.length ? open.map((one, index) => incidentRow(one, index < 3)) : [note("None.")]));
  show("closed", closed, () => (closed.length ? closed.map((one) => incidentRow(one, false)) : [note("None.")]));
  const most = [...live.assets.map(([asset, flags]) => [assetName(asset), flags]), ...live.tags];
  show("most", most, () =>
    [most.length ? table(["Asset or tag", "Flagged"], most.map(([name, flags]) => [name, count(flags)])) : note("None.")]);
  showError(status.problems.map(({ message }) => `• ${message}`).join("\n"));
}

async function keepRefreshing() {
  if (!document.hidden && !byId("token-dialog").open) {
    await refresh().catch((error) => showError(`This view is out of date: ${error.message}`));
  }
  setTimeout(keepRefreshing, REFRESH_MS);
}

function previewThreshold(value) {
  draft = value;
  if (live) showThreshold();
}

const rounded = (value) => Number(value.toPrecision(3));
const drag = (event) => event.buttons && range && previewThreshold(rounded(scoreAt(byId("histogram"), range, event.clientX)));
byId("histogram").onpointerdown = byId("histogram").onpointermove = drag;
byId("slider").oninput = ({ target }) => previewThreshold(rounded(10 ** target.value));
byId("value").oninput = ({ target }) => target.validity.valid && previewThreshold(target.valueAsNumber);
byId("cancel").onclick = () => previewThreshold(null);
byId("asset").onchange = window.onresize = () => live && showScores();
byId("detector").onchange = () => (draft = null, refresh());
byId("threshold-form").onsubmit = async (event) => {
  event.preventDefault();
  try {
    Object.assign(status, await request("v1/admin/threshold", { method: "PUT", body: JSON.stringify({ threshold: draft }) }));
    previewThreshold(null);
  } catch (error) {
    showError(`The threshold was not changed: ${error.message}`);
  }
};
keepRefreshing();
