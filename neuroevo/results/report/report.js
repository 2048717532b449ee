// User text is only ever inserted as text nodes, or passed through `escapeMarkup`, since Plotly parses tags in labels.
const getElement = (id) => document.getElementById(id);
const run = JSON.parse(getElement("run").textContent);
const BLUE = "#2563c9", GRAY = "#c4c9d1", AMBER = "#e08a00";
const escapeMarkup = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const frontRows = run.models.map((model) => model.row);
let selectedId = run.picks.knee;

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function formatCell(cell, columnName) {
  if (typeof cell !== "number" || columnName === "id") return String(cell ?? "");
  return Number.isInteger(cell) ? cell.toLocaleString("en") : cell.toPrecision(4);
}

const isNumericColumn = (rows, name) => rows.some((row) => typeof row[name] === "number");

function createTable(rows, names = [...new Set(rows.flatMap(Object.keys))], titles = names) {
  const properties = names.map((name) => ({ className: isNumericColumn(rows, name) ? "number" : "" }));
  const header = createElement("tr", {}, ...titles.map((title, index) => createElement("th", properties[index], title)));
  const createRow = (row) => createElement("tr", {}, ...names.map((name, index) => createElement("td", properties[index], formatCell(row[name], name))));
  return createElement("table", {}, createElement("thead", {}, header), createElement("tbody", {}, ...rows.map(createRow)));
}

function drawChart(container, traces, layout) {
  const defaultLayout = { margin: { l: 55, r: 20, t: 25, b: 40 }, legend: { orientation: "h", y: 1.12 }, hovermode: "closest" };
  Plotly.react(container, traces, { ...defaultLayout, ...layout }, { responsive: true, displayModeBar: false });
}

const createAxis = (title, options) => ({ title: { text: escapeMarkup(title) }, automargin: true, zeroline: false, minorloglabels: "complete", ...options });
const createTicks = (labels) => ({ tickvals: labels.map((_, index) => index), ticktext: labels.map(escapeMarkup) });

function drawFront() {
  const x = getElement("x").value, y = getElement("y").value;
  const createScatter = (name, rows, marker) => ({
    name, marker, mode: "markers", x: rows.map((row) => row[x]), y: rows.map((row) => row[y]),
    customdata: rows.map((row) => row.id), text: rows.map((row) => escapeMarkup(`${row.id}: ${row.architecture ?? ""}`)),
  });
  const front = createScatter("front", frontRows, { color: BLUE, size: 9 });
  const filterById = (id) => frontRows.filter((row) => row.id === id);
  if (y === "test_error" && frontRows.every((row) => row.test_error_low != null)) {
    const getDistances = (bound) => frontRows.map((row) => Math.abs(row[bound] - row[y]));
    front.error_y = { array: getDistances("test_error_high"), arrayminus: getDistances("test_error_low"), thickness: 1 };
  }
  const trials = run.trials.filter((row) => row[x] != null && row[y] != null);
  const getAxisType = (name) => (run.logarithmic && frontRows.every((row) => row[name] > 0) ? "log" : "linear");
  // Outliers far above the front are omitted, since they would compress its vertical range.
  const frontYs = frontRows.map((row) => row[y]), maxY = 2.1 * Math.max(...frontYs) - Math.min(...frontYs);
  const visibleTrials = run.logarithmic && maxY > 0 ? trials.filter((row) => row[y] <= maxY) : trials;
  drawChart("front", [
    { ...createScatter("trials", visibleTrials, { color: GRAY, size: 5 }), hoverinfo: "skip" },
    front,
    createScatter("knee", filterById(run.picks.knee), { color: AMBER, size: 15, symbol: "star" }),
    createScatter("selected", filterById(selectedId), { color: "black", size: 22, symbol: "circle-open" }),
  ], { xaxis: createAxis(x, { type: getAxisType(x) }), yaxis: createAxis(y, { type: getAxisType(y) }) });
}

// `graph` has a [label, input indices] pair per node. Each node is placed one column after its last input.
function createDiagram(graph) {
  const columns = [], nodes = [];
  for (const [label, sources] of graph) {
    const column = Math.max(-1, ...sources.map((source) => nodes[source].column)) + 1;
    nodes.push({ label, sources, column, row: (columns[column] ??= []).push(label) - 1 });
  }
  const widths = columns.map((labels) => 20 + 7 * Math.max(...labels.map((label) => label.length)));
  const lefts = widths.map((_, index) => widths.slice(0, index).reduce((sum, width) => sum + width + 34, 2));
  const height = 30 + 34 * Math.max(...columns.map((labels) => labels.length)), width = lefts.at(-1) + widths.at(-1) + 2;
  const getCenterY = ({ column, row }) => height / 2 + 34 * (row - (columns[column].length - 1) / 2);
  const edges = nodes.flatMap((to) => to.sources.map((source) => {
    const from = nodes[source], startX = lefts[from.column] + widths[from.column], endX = lefts[to.column];
    const controlY = (getCenterY(from) + getCenterY(to)) / 2 - (to.column > from.column + 1 ? 50 : 0);
    return createSvgElement("path", { d: `M${startX} ${getCenterY(from)}Q${(startX + endX) / 2} ${controlY} ${endX} ${getCenterY(to)}` });
  }));
  const boxes = nodes.flatMap((node) => [
    createSvgElement("rect", { x: lefts[node.column], y: getCenterY(node) - 13, width: widths[node.column], height: 26, rx: 5 }),
    createSvgElement("text", { x: lefts[node.column] + widths[node.column] / 2, y: getCenterY(node) }, node.label),
  ]);
  return createSvgElement("svg", { class: "diagram", width, viewBox: `0 0 ${width} ${height}` }, ...edges, ...boxes);
}

function showDiagnostics({ split, confusion, residuals, dependence, saliency }, addSection) {
  const splitName = split === "test" ? "test rows" : "validation rows";
  const addChartSection = (title) => addSection(title, createElement("div", { className: "chart" }));
  // A class that no training row has is -1, which `at` maps to the last label.
  const labels = confusion?.some(([actual]) => actual < 0) ? [...run.labels, "(unseen)"] : run.labels;
  if (confusion && labels.length < 20) {
    const z = labels.map(() => run.labels.map(() => 0));
    for (const [actual, predicted, count] of confusion) z.at(actual)[predicted] = count;
    const container = addChartSection(`Confusion matrix, on ${splitName}`);
    container.style.height = `${Math.max(200, 90 + 24 * labels.length)}px`;
    drawChart(container, [{ type: "heatmap", z, texttemplate: "%{z}", colorscale: [[0, "#fff"], [1, BLUE]], showscale: false, hoverinfo: "skip" }],
      { xaxis: createAxis("predicted", createTicks(run.labels)), yaxis: createAxis("true", { ...createTicks(labels), autorange: "reversed" }) });
  } else if (confusion) {
    const errors = confusion.filter(([actual, predicted]) => actual !== predicted).slice(0, 12);
    addSection(`Most frequent misclassifications, on ${splitName}`,
      createTable(errors.map(([actual, predicted, count]) => ({ true: labels.at(actual), predicted: labels[predicted], rows: count }))));
  }
  residuals?.slice(0, 6).forEach(({ counts, reach: maxResidual }, targetIndex) => {
    const x = counts.map((_, index) => maxResidual * ((2 * index + 1) / counts.length - 1));
    drawChart(addChartSection(`Residuals, on ${splitName}`), [{ type: "bar", x, y: counts, marker: { color: BLUE } }],
      { xaxis: createAxis(`predicted minus true ${run.targets[targetIndex]}`), yaxis: createAxis("rows") });
  });
  if (dependence) {
    const topColumns = dependence.slice(0, 10), names = topColumns.map(([column]) => run.columns[column]);
    drawChart(addChartSection("Feature importance"),
      [{ type: "bar", orientation: "h", x: topColumns.map(([, fraction]) => fraction), marker: { color: BLUE }, hoverinfo: "x" }],
      { xaxis: createAxis("fraction of the change in output", { tickformat: ".0%" }), yaxis: createAxis("", { ...createTicks(names), autorange: "reversed" }) });
  }
  if (saliency) {
    drawChart(addChartSection("Saliency map"), [{ type: "heatmap", z: saliency, colorscale: "Viridis" }],
      { xaxis: { visible: false }, yaxis: { visible: false, autorange: "reversed", scaleanchor: "x" } });
  }
}

function selectModel(id) {
  const modelIndex = frontRows.findIndex((row) => row.id === id), panel = getElement("model");
  const { row, diagram, diagnosis, samples, ancestors, command } = run.models[modelIndex];
  const rules = Object.keys(run.picks).filter((rule) => run.picks[rule] === id).join(" and ");
  const addSection = (title, content) => (panel.append(createElement("h3", {}, title), content), content);
  selectedId = id;
  panel.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
  panel.replaceChildren(createElement("h2", {}, `Model ${id}${rules && `, the ${rules}`}`), createElement("p", {}, row.architecture ?? ""));
  if (diagram.length) panel.append(createDiagram(diagram));
  const metricNames = run.order.filter((name) => !/^(id|architecture|feasible|test_error_(low|high))$/.test(name) && row[name] != null);
  const interval = row.test_error_low == null ? "" : ` (95%: ${row.test_error_low.toPrecision(3)} to ${row.test_error_high.toPrecision(3)})`;
  panel.append(createElement("p", {}, metricNames.map((name) => `${name} ${formatCell(row[name])}${name === "test_error" ? interval : ""}`).join(" · ")));
  addSection("Usage", createElement("code", {}, command));
  if (diagnosis) showDiagnostics(diagnosis, addSection);
  else if (run.target) addSection("Diagnostics", createElement("p", { className: "note" }, "Diagnostics need the data, which a run does not store. Pass --data."));
  if (samples.picture) addSection("Samples", createElement("img", { src: `data:image/png;base64,${samples.picture}`, alt: "samples" }));
  if (samples.rows) addSection("Samples", createElement("div", { className: "scroll" }, createTable(samples.rows, samples.names.map((_, index) => index), samples.names)));
  addSection("Ancestry, newest first", createTable(ancestors, ["id", "loss", "trials", "architecture", "crossed with"], ["id", run.axes[1], "trials", "architecture", "crossed with"]));
  getElement("models").querySelectorAll("tbody tr").forEach((tableRow, index) => tableRow.classList.toggle("selected", index === modelIndex));
  drawFront();
}

if (run.models.length) {
  const columnNames = run.order.filter((name) => name !== "feasible" && frontRows.some((row) => row[name] != null));
  const numericNames = columnNames.filter((name) => isNumericColumn(frontRows, name));
  for (const [index, id] of ["x", "y"].entries()) {
    getElement(id).append(...numericNames.map((name) => createElement("option", { value: name, selected: name === run.axes[index] }, name)));
    getElement(id).onchange = drawFront;
  }
  getElement("models").append(createTable(frontRows, columnNames.filter((name) => !/^test_error_(low|high)$/.test(name))));
  getElement("models").querySelectorAll("tbody tr").forEach((tableRow, index) => {
    const selectRow = () => selectModel(frontRows[index].id);
    Object.assign(tableRow, { tabIndex: 0, onclick: selectRow, onkeydown: (event) => event.key === "Enter" && selectRow() });
  });
  selectModel(selectedId);
  getElement("front").on("plotly_click", (event) => selectModel(event.points[0].customdata));
  const { seconds, best, hypervolume } = run.progress;
  const createStepTrace = (color) => ({ x: seconds, mode: "lines+markers", marker: { size: 4 }, line: { shape: "hv", color } });
  drawChart("progress", [
    { ...createStepTrace(BLUE), y: best, name: `best ${escapeMarkup(run.axes[1])}` },
    { ...createStepTrace(AMBER), y: hypervolume, name: "hypervolume", yaxis: "y2" },
  ], {
    xaxis: createAxis("seconds", { range: [0, run.status.seconds] }),
    yaxis: createAxis(run.axes[1], { rangemode: run.logarithmic ? "nonnegative" : "normal" }),
    yaxis2: createAxis("hypervolume", { overlaying: "y", side: "right", showgrid: false, tickmode: "auto" }),
  });
  getElement("stages").append(createTable(run.stages, ["stage", "trials", "worker seconds", "best before", "best after"]));
}
drawChart("utilization", [
  { x: run.use.seconds, y: run.use.busy, name: "busy", fill: "tozeroy", line: { color: BLUE } },
  { x: run.use.seconds, y: run.use.workers, name: "at launch", line: { color: GRAY, dash: "dash" } },
], { xaxis: createAxis("seconds"), yaxis: createAxis("workers", { rangemode: "tozero" }) });
getElement("failures").append(run.failures.length ? createTable(run.failures, ["trials", "reason"]) : "None.");
