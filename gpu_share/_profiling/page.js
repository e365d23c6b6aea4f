"use strict";
// Names come from users, so they enter the page only through textContent.

const data = JSON.parse(document.getElementById("data").textContent);
const WIDTH = 1100, HEIGHT = 260, LEFT = 76, RIGHT = 20, TOP = 8, BOTTOM = 24;
const STYLES = {
  solid: { "stroke-width": 1.6 },
  dashed: { "stroke-width": 1.3, "stroke-dasharray": "7 4" },
  dotted: { "stroke-width": 1.6, "stroke-dasharray": "2 3" },
  wide: { "stroke-width": 5, "stroke-opacity": 0.25 },
};
const logScale = document.getElementById("log");
const hidden = new Set();
let view = [0, data.chart.seconds];

function element(parent, tag, text = "") {
  const node = parent.appendChild(document.createElement(tag));
  node.textContent = text;
  return node;
}

function shape(parent, tag, attributes, text = "") {
  const node = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

const size = (mib) => (mib ? `${mib.toLocaleString("en")} MiB` : "-");
const stroke = (line) => ({ fill: "none", stroke: line.colour, ...STYLES[line.style] });
const toX = (seconds) => LEFT + ((seconds - view[0]) / (view[1] - view[0])) * (WIDTH - LEFT - RIGHT);
const toSeconds = (x) => view[0] + ((x - LEFT) / (WIDTH - LEFT - RIGHT)) * (view[1] - view[0]);
const clamp = (x) => Math.min(Math.max(x, LEFT), WIDTH - RIGHT);

function roundTicks(low, high, count) {
  const rough = (high - low) / count, power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
  const ticks = [];
  for (let n = Math.ceil(low / step); n * step <= high; n++) ticks.push(Number((n * step).toPrecision(10)));
  return ticks;
}

// The levels of a line that are in view, as [from, to, MiB].
function levels(line) {
  return line.mib
    .map((mib, i) => [line.seconds[i], line.seconds[i + 1], mib])
    .filter(([from, to, mib]) => mib && to > view[0] && from < view[1]);
}

function verticalScale(values) {
  const highest = values.reduce((a, b) => Math.max(a, b), 5);
  const place = (share) => HEIGHT - BOTTOM - share * (HEIGHT - TOP - BOTTOM);
  if (!logScale.checked) {
    return { toY: (mib) => place(mib / highest / 1.08), ticks: roundTicks(0, highest * 1.08, 5) };
  }
  const low = Math.floor(Math.log2(values.reduce((a, b) => Math.min(a, b), highest)));
  const high = Math.floor(Math.log2(highest)) + 1, step = Math.ceil((high - low) / 8);
  const ticks = [];
  for (let power = low; power <= high; power += step) ticks.push(2 ** power);
  return { toY: (mib) => place((Math.log2(mib) - low) / (high - low)), ticks };
}

function drawAxes(svg, { toY, ticks }) {
  for (const mib of ticks) {
    shape(svg, "line", { x1: LEFT, x2: WIDTH - RIGHT, y1: toY(mib), y2: toY(mib), stroke: "#e8e8e8" });
    shape(svg, "text", { class: "y", x: LEFT - 6, y: toY(mib) + 4, "text-anchor": "end" }, mib ? size(mib) : "0");
  }
  const span = view[1] - view[0];
  const [unit, per] = span > 7200 ? ["h", 3600] : span > 300 ? ["min", 60] : ["s", 1];
  for (const tick of roundTicks(view[0] / per, view[1] / per, 10)) {
    shape(svg, "text", { class: "x", x: toX(tick * per), y: HEIGHT - 6, "text-anchor": "middle" }, `${tick} ${unit}`);
  }
}

function drawPanel({ panel, svg }) {
  svg.replaceChildren();
  const shown = panel.lines.filter((line) => !hidden.has(line)).map((line) => [line, levels(line)]);
  const scale = verticalScale(shown.flatMap(([, found]) => found.map((level) => level[2])));
  drawAxes(svg, scale);
  for (const [line, found] of shown) {
    const steps = found.map(([from, to, mib], i) => {
      const y = scale.toY(mib).toFixed(1), joined = i && found[i - 1][1] === from;
      return `${joined ? "V" : `M${clamp(toX(from)).toFixed(1)} `}${y}H${clamp(toX(to)).toFixed(1)}`;
    });
    shape(svg, "path", { class: "line", d: steps.join(""), "stroke-linecap": line.style === "solid" ? "square" : "butt", ...stroke(line) });
  }
}

function addLegend(section, panel) {
  const legend = element(section, "div");
  legend.className = "legend";
  return panel.lines.map((line) => {
    const button = element(legend, "button");
    shape(shape(button, "svg", {}), "path", { d: "M0 5H26", ...stroke(line) });
    element(button, "span", line.label);
    button.ariaPressed = true;
    button.onclick = () => {
      if (!hidden.delete(line)) hidden.add(line);
      button.ariaPressed = !hidden.has(line);
      redraw();
    };
    return element(button, "output");
  });
}

function followPointer(svg, panel, readouts) {
  const pointerX = (event) => {
    const box = svg.getBoundingClientRect();
    return clamp(((event.clientX - box.left) / box.width) * WIDTH);
  };
  let start = null;
  const clear = () => {
    svg.querySelector(".cursor")?.remove();
    readouts.forEach((readout) => (readout.textContent = ""));
  };
  svg.onpointerdown = (event) => {
    start = pointerX(event);
    svg.setPointerCapture(event.pointerId);
  };
  svg.onpointermove = (event) => {
    clear();
    const x = pointerX(event), from = Math.min(x, start ?? x), width = Math.abs(x - (start ?? x)) + 1;
    shape(svg, "rect", { class: "cursor", x: from, width, y: TOP, height: HEIGHT - TOP - BOTTOM, fill: "#0003" });
    panel.lines.forEach((line, n) => {
      const under = levels(line).filter(([a, b]) => a <= toSeconds(x + 0.5) && b > toSeconds(x - 0.5));
      readouts[n].textContent = line.cap ? "" : ` ${size(Math.max(0, ...under.map((level) => level[2])))}`;
    });
  };
  svg.onpointerup = (event) => {
    const x = pointerX(event), from = start ?? x;
    start = null;
    if (Math.abs(x - from) < 5 || view[1] - view[0] < 0.01) return;
    view = [toSeconds(Math.min(from, x)), toSeconds(Math.max(from, x))];
    redraw();
  };
  svg.onpointerleave = clear;
}

function addPanel(panel) {
  const section = element(document.getElementById("panels"), "section");
  element(section, "h2", panel.title);
  const svg = shape(section, "svg", { class: "plot", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": panel.title });
  followPointer(svg, panel, addLegend(section, panel));
  return { panel, svg };
}

function addRow(parent, name, each) {
  const row = element(document.getElementById(parent), "tr");
  const figures = [each.gpu_peak_mib, each.needed_mib, each.host_peak_mib, each.recommended_cap_mib].map(size);
  if (!each.gpu_peak_mib && each.recommended_cap_mib) figures[0] = "unknown";
  for (const text of [name, each.processes ?? "", ...figures]) element(row, "td", text);
}

const panels = data.chart.panels.map(addPanel);
const redraw = () => panels.forEach(drawPanel);

document.title = document.getElementById("title").textContent = data.chart.title;
data.programs.slice(0, 30).forEach((program) => addRow("programs", program.name, program));
addRow("job", "whole job", data.job);
data.notes.forEach((note) => element(document.getElementById("notes"), "p", note));
data.findings.forEach((text) => element(document.getElementById("findings"), "pre", text));
logScale.checked = data.log;
logScale.onchange = redraw;
document.getElementById("reset").onclick = () => {
  view = [0, data.chart.seconds];
  redraw();
};
redraw();
