const figures = JSON.parse(document.getElementById("figures").textContent);
const style = {
  font: { family: "system-ui, sans-serif", size: 13, color: "#1c2430" },
  margin: { l: 10, r: 10, t: 10, b: 10 },
  legend: { orientation: "h", y: 1.02, yanchor: "bottom" },
  showlegend: true,
};
for (const [id, { data, layout }] of Object.entries(figures)) {
  const options = { responsive: true, displayModeBar: false };
  Plotly.newPlot(id, data, { ...structuredClone(style), ...layout }, options);
}
