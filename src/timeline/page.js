// Draws the data that page.c has written. Names come from the checkpoint, so they reach the page only as textContent
// or as text on a canvas. Only the rows in sight are drawn, which keeps thousands of tensors quick.
"use strict";

const NONFINITE = -1; // The figure of a tensor that has NaN or Inf.
const WIDEST_RATIO = Math.log(30);
const MOST_LISTED = 200;
const CURVE_LEFT = 54; // The room for the labels of a tensor's curve.
const VIRIDIS = ["#440154", "#3b528b", "#21918c", "#5ec962", "#fde725"];
const FONT = "12px system-ui, sans-serif";

const $ = (id) => document.getElementById(id);
const { about, figures: rawFigures } = JSON.parse($("data").textContent);
const figures = rawFigures.map((list) => Float64Array.from(list, (figure) => figure ?? NaN));
const columnCount = about.columns.length;
const isRun = about.axis === "step";
const offered = about.measures.map((_, measure) => measure).filter((m) => figures[m].some((f) => !Number.isNaN(f)));

const state = { rows: [], cells: null, rowHeight: 0, span: [0, 1], parameter: 0, column: 0, theme: {}, ramp: [] };
const currentMeasure = () => Number($("measure").value);
const showsRatio = () => $("scale").value === "usual";

// Figures.

function figuresOf(measure, parameter) {
  return figures[measure].subarray(parameter * columnCount, (parameter + 1) * columnCount);
}

function median(numbers) {
  const sorted = Float64Array.from(numbers).filter((number) => number > 0).sort();
  return sorted[(sorted.length - 1) >> 1];
}

// A tensor's kin have its name in other layers.
const families = new Map();
const kinOf = about.parameters.map((name, parameter) => {
  const family = name.replace(/\d+\./g, ".");
  if (!families.has(family)) families.set(family, []);
  families.get(family).push(parameter);
  return families.get(family);
});

// In a run, the usual figure is the tensor's own median. Movement is taken as absolute for that, since an accident that
// enlarges a weight would otherwise make all the steps before it look large.
function ratiosInRun(measure, parameter) {
  const rms = figuresOf(about.measures.indexOf("weight RMS"), parameter);
  const isMovement = about.measures[measure].includes("movement");
  const scaleAt = (step) => (isMovement ? rms[step - 1] || rms[step] : 1);
  const own = figuresOf(measure, parameter).map((figure, step) => figure * scaleAt(step));
  const usual = median(own);
  return own.map((figure) => (figure ? figure / usual : figure === 0 && !usual && !isMovement ? 1 : figure));
}

// In a checkpoint, it is the median of the tensor's kin.
function ratiosAmongKin(measure, parameter, usualOfKin) {
  const kin = kinOf[parameter];
  const usualIn = (_, column) => median(kin.map((other) => figuresOf(measure, other)[column]));
  if (!usualOfKin.has(kin)) usualOfKin.set(kin, about.columns.map(usualIn));
  const usual = usualOfKin.get(kin);
  return figuresOf(measure, parameter).map((figure, at) => (figure === 0 && !usual[at] ? 1 : figure / usual[at]));
}

const shadeCache = new Map();

// A shade is the logarithm that a colour stands for. It is Infinity for NaN or Inf, and NaN where there is no figure.
function currentShades() {
  const [measure, usualOfKin] = [currentMeasure(), new Map()];
  const key = `${measure} ${showsRatio()}`;
  if (!shadeCache.has(key)) {
    const shades = figures[measure].slice();
    for (let parameter = 0; showsRatio() && parameter < about.parameters.length; parameter++) {
      shades.set((isRun ? ratiosInRun : ratiosAmongKin)(measure, parameter, usualOfKin), parameter * columnCount);
    }
    const logarithm = (shade, cell) => (figures[measure][cell] === NONFINITE ? Infinity : Math.log(shade));
    shadeCache.set(key, shades.map(logarithm));
  }
  return shadeCache.get(key);
}

function format(figure) {
  if (figure === NONFINITE) return "NaN or Inf";
  if (Number.isNaN(figure)) return "none";
  const size = Math.abs(figure);
  return size && (size < 1e-2 || size >= 1e5) ? figure.toExponential(1) : String(Number(figure.toPrecision(3)));
}

// Rows.

// The filter is plain text, in which * stands for anything.
function matchesFilter(name) {
  let at = 0;
  const text = name.toLowerCase();
  return $("filter").value.trim().toLowerCase().split("*").every((part) => {
    const found = text.indexOf(part, at);
    at = found + part.length;
    return found >= 0;
  });
}

const isShown = (parameter) => matchesFilter(`model/${about.parameters[parameter]}`);

// A layer's cell is that of its most striking tensor, so that one culprit is not averaged away.
function buildRows() {
  const byName = new Map();
  const names = $("grouping").value === "layers" ? about.layers : about.parameters;
  names.forEach((name, parameter) => {
    if (!isShown(parameter)) return;
    if (!byName.has(name)) byName.set(name, { name, members: [] });
    byName.get(name).members.push(parameter);
  });
  state.rows = [...byName.values()];
  const ofTensors = currentShades();
  const weight = showsRatio() ? (shade) => Math.min(Math.abs(shade), shade > 0 ? Infinity : 1e9) : (shade) => shade;
  const shades = new Float64Array(state.rows.length * columnCount).fill(NaN);
  const owners = new Int32Array(shades.length);
  let [low, high] = [Infinity, -Infinity];
  state.rows.forEach(({ members }, row) => {
    for (let column = 0, cell = row * columnCount; column < columnCount; column++, cell++) {
      for (const parameter of members) {
        const shade = ofTensors[parameter * columnCount + column];
        if (!Number.isNaN(shades[cell]) && !(weight(shade) > weight(shades[cell]))) continue;
        shades[cell] = shade;
        owners[cell] = parameter;
      }
      if (Number.isFinite(shades[cell])) [low, high] = [Math.min(low, shades[cell]), Math.max(high, shades[cell])];
    }
  });
  state.cells = { shades, owners };
  if (!(low < high)) [low, high] = low === high ? [low - 1, low + 1] : [0, 1];
  state.span = showsRatio() ? [-WIDEST_RATIO, WIDEST_RATIO] : [low, high];
  const room = parseFloat(getComputedStyle($("scroller")).maxHeight);
  state.rowHeight = Math.max(15, Math.min(34, Math.floor(room / state.rows.length)));
  const height = Math.max(1, state.rows.length) * state.rowHeight;
  $("extent").style.height = `${height}px`;
  $("map").style.height = `${Math.min(height, room)}px`;
}

const rowOf = (parameter) => state.rows.findIndex((row) => row.members.includes(parameter));

// Drawing.

function readTheme() {
  const style = getComputedStyle(document.documentElement);
  for (const name of ["page", "panel", "ink", "faint", "rule", "line", "alarm", "ratio"]) {
    state.theme[name] = style.getPropertyValue(`--${name}`).trim();
  }
  const stops = (showsRatio() ? state.theme.ratio.split(" ") : VIRIDIS).map((colour) =>
    [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16)),
  );
  state.ramp = Array.from({ length: 65 }, (_, at) => {
    const place = (at / 64) * (stops.length - 1);
    const below = Math.min(Math.floor(place), stops.length - 2);
    const mix = (part, i) => Math.round(part + (stops[below + 1][i] - part) * (place - below));
    return `rgb(${stops[below].map(mix)})`;
  });
}

function colourOf(shade) {
  const [low, high] = state.span;
  return state.ramp[Math.round(64 * Math.max(0, Math.min(1, (shade - low) / (high - low))))];
}

function penFor(canvas) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { font: FONT, textBaseline: "middle", lineJoin: "round" });
  return { pen, width, height };
}

// The loss, the axis and the map share their columns.
function columnsLayout() {
  const width = $("map").clientWidth;
  const left = Math.round(Math.min($("grouping").value === "layers" ? 190 : 300, width * 0.4));
  return { left, each: (width - left) / columnCount };
}

// Text that is too long loses its start, since names differ at their ends.
function write(pen, text, x, y, align, room = Infinity, colour = state.theme.faint) {
  let shown = text.slice(-200);
  for (let cut = 1; shown.length > 1 && pen.measureText(shown).width > room; cut += 2) {
    shown = `…${text.slice(-200).slice(cut)}`;
  }
  Object.assign(pen, { textAlign: align, fillStyle: colour });
  pen.fillText(shown, x, y);
}

function stroke(pen, colour, width, trace) {
  Object.assign(pen, { strokeStyle: colour, lineWidth: width });
  pen.beginPath();
  trace();
  pen.stroke();
}

function line(pen, colour, x0, y0, x1, y1) {
  stroke(pen, colour, 1, () => (pen.moveTo(x0, y0), pen.lineTo(x1, y1)));
}

// Marks differ in shape, so that none depends on its colour.
function cross(pen, x, y, colour) {
  stroke(pen, colour, 1.5, () => [-3, 3].forEach((side) => (pen.moveTo(x - 3, y - side), pen.lineTo(x + 3, y + side))));
}

function ring(pen, x, y) {
  stroke(pen, state.theme.page, 4, () => pen.arc(x, y, 4, 0, 2 * Math.PI));
  stroke(pen, state.theme.ink, 1.5, () => pen.arc(x, y, 4, 0, 2 * Math.PI));
}

function drawMap() {
  const { pen, width, height } = penFor($("map"));
  const { left, each } = columnsLayout();
  const { rows, rowHeight, theme } = state;
  const top = $("scroller").scrollTop;
  const edge = (column) => Math.round(left + column * each);
  const middle = (row) => (row + 0.5) * rowHeight - top;
  const [gap, chosen, inSight] = [each > 8 ? 1 : 0, rowOf(state.parameter), new Map()];
  const breadth = (column) => Math.max(1, edge(column + 1) - edge(column) - gap);
  const box = (row, column) => [edge(column), row * rowHeight - top, breadth(column), rowHeight - 1];
  if (!rows.length) write(pen, "No tensor matches.", width / 2, height / 2, "center");
  for (let row = Math.floor(top / rowHeight); row < rows.length && row * rowHeight < top + height; row++) {
    write(pen, rows[row].name, left - 8, middle(row), "right", left - 8, row === chosen ? theme.ink : theme.faint);
    rows[row].members.forEach((parameter) => inSight.set(parameter, row));
    for (let column = 0; column < columnCount; column++) {
      const shade = state.cells.shades[row * columnCount + column];
      if (Number.isNaN(shade)) continue;
      pen.fillStyle = shade === Infinity ? theme.ink : colourOf(shade);
      pen.fillRect(...box(row, column));
      if (shade === Infinity && gap) cross(pen, left + (column + 0.5) * each, middle(row), theme.page);
    }
  }
  for (const { parameter, column, score } of about.findings) {
    if (score > 0 && inSight.has(parameter)) ring(pen, left + (column + 0.5) * each, middle(inSight.get(parameter)));
  }
  if (chosen >= 0) stroke(pen, theme.ink, 1.5, () => pen.rect(...box(chosen, state.column)));
}

// Steps are labelled without the start that all share, as "checkpoint-".
function drawAxis() {
  const { pen, height } = penFor($("axis"));
  const { left, each } = columnsLayout();
  const start = isRun ? about.columns[0].match(/^\D*/)[0] : "";
  const shared = about.columns.every((name) => name.startsWith(start) && name !== start) ? start : "";
  const labels = about.columns.map((name) => name.slice(shared.length));
  const widest = Math.min(160, labels.reduce((most, label) => Math.max(most, pen.measureText(label).width), 0));
  const stride = isRun ? Math.ceil((widest + 14) / each) : 1;
  write(pen, shared || about.axis, left - 8, height / 2, "right", left - 8);
  for (let column = stride >> 1; column + stride / 2 <= columnCount; column += stride) {
    write(pen, labels[column], left + (column + 0.5) * each, height / 2, "center", stride * each - 6);
  }
}

// Draws points [x, figure] between the top and the bottom, and labels the extremes to the left of `left`.
function drawCurve(pen, points, left, top, bottom) {
  const finite = points.map(([, figure]) => figure).filter(Number.isFinite);
  const low = finite.reduce((a, b) => Math.min(a, b), Infinity);
  const high = finite.reduce((a, b) => Math.max(a, b), -Infinity);
  const scaled = low > 0 && high > 20 * low ? Math.log : (figure) => figure;
  const share = (figure) => (high > low ? (scaled(figure) - scaled(low)) / (scaled(high) - scaled(low)) : 0.5);
  const y = (figure) => bottom - (bottom - top) * share(figure);
  for (const figure of new Set(finite.length ? [low, high] : [])) {
    write(pen, format(figure), left - 6, y(figure), "right");
  }
  if (scaled === Math.log) write(pen, "log", left + 3, top, "left");
  stroke(pen, state.theme.line, 1.5, () => {
    points.forEach(([x, figure], at) => {
      if (!Number.isFinite(figure)) return;
      if (!Number.isFinite(points[at - 1]?.[1])) pen.moveTo(x, y(figure));
      pen.lineTo(x, y(figure));
      if (points.length < 16) pen.rect(x - 0.75, y(figure) - 0.75, 1.5, 1.5), pen.moveTo(x, y(figure));
    });
  });
  points.forEach(([x, figure]) => figure === Infinity && cross(pen, x, top, state.theme.alarm));
}

function drawLoss() {
  if ($("loss").hidden) return;
  const { pen, height } = penFor($("loss"));
  const { left, each } = columnsLayout();
  const x = (place) => left + (place + 0.5) * each;
  pen.fillStyle = state.theme.panel;
  pen.fillRect(left, 0, each * columnCount, height);
  line(pen, state.theme.faint, x(state.column), 0, x(state.column), height);
  const points = about.losses.filter(([place]) => place >= -0.5).map(([place, loss]) => [x(place), loss ?? Infinity]);
  drawCurve(pen, points, left, 9, height - 9);
  write(pen, "loss", left - 6, height / 2, "right", left, state.theme.ink);
}

function drawLegend() {
  const { pen } = penFor($("legend"));
  const { left } = columnsLayout();
  const [low, high] = state.span;
  state.ramp.forEach((colour, at) => {
    pen.fillStyle = colour;
    pen.fillRect(left + 3 * at, 2, 3, 12);
  });
  const values = [low, (low + high) / 2, high].map((shade) => format(Math.exp(shade)));
  const labels = showsRatio() ? ["÷30", "usual", "×30"] : values;
  labels.forEach((label, at) => write(pen, label, left + 97.5 * at, 25, ["left", "center", "right"][at]));
  pen.fillStyle = state.theme.ink;
  pen.fillRect(left + 215, 1, 14, 14);
  cross(pen, left + 222, 8, state.theme.page);
  write(pen, "NaN or Inf", left + 235, 9, "left");
  if (!isRun) return;
  ring(pen, left + 318, 8);
  write(pen, "finding", left + 329, 9, "left");
}

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// A long name breaks after a dot or a slash.
function nameElement(name, className) {
  const span = element("span", "", className);
  span.append(...name.split(/(?<=[./])/).flatMap((part) => [part, document.createElement("wbr")]));
  return span;
}

// A run's tensor has a curve for each measure. A checkpoint has one for each state, through the tensor's kin.
function curvesOf(parameter) {
  if (isRun) {
    return offered.map((measure) => ({
      name: about.measures[measure],
      values: [...figuresOf(measure, parameter)],
      at: state.column,
    }));
  }
  const kin = kinOf[parameter];
  return about.columns.map((name, column) => ({
    name: `${name}, by layer`,
    values: kin.map((other) => figuresOf(currentMeasure(), other)[column]),
    at: kin.indexOf(parameter),
  }));
}

function drawCurves() {
  $("selected").replaceChildren(nameElement(about.parameters[state.parameter]));
  const curves = curvesOf(state.parameter).filter(({ values }) => values.some((figure) => !Number.isNaN(figure)));
  $("curves").replaceChildren(...curves.map(() => element("figure", "")));
  curves.forEach(({ name, values, at }, number) => {
    const [caption, canvas] = [element("figcaption", name), element("canvas", "")];
    canvas.title = `${name}: ${format(values[at])}`;
    $("curves").children[number].append(caption, canvas);
    const { pen, width, height } = penFor(canvas);
    const x = (place) => CURVE_LEFT + ((place + 0.5) * (width - CURVE_LEFT)) / values.length;
    pen.fillStyle = state.theme.panel;
    pen.fillRect(CURVE_LEFT, 0, width, height);
    line(pen, state.theme.faint, x(at), 0, x(at), height);
    const points = values.map((figure, place) => [x(place), figure === NONFINITE ? Infinity : figure]);
    drawCurve(pen, points, CURVE_LEFT, 8, height - 8);
  });
}

function listFindings() {
  const shown = about.findings.filter((finding) => isShown(finding.parameter));
  const count = `${shown.length || "No"} finding${shown.length === 1 ? "" : "s"}`;
  $("count").textContent = shown.length > MOST_LISTED ? `The first ${MOST_LISTED} of ${count}` : count;
  const items = shown.slice(0, MOST_LISTED).map((finding) => {
    const [item, button] = [element("li", ""), element("button", "")];
    const places = ["row", "rank"].filter((key) => finding[key] >= 0).map((key) => `${key} ${finding[key]}`);
    const where = [...(isRun ? [about.columns[finding.column]] : []), ...places].join(", ");
    button.append(
      nameElement(finding.path, "path"),
      element("span", finding.score > 0 ? finding.score.toFixed(1) : "", "score"),
      element("span", `${where}: ${finding.detail}`, "detail"),
    );
    button.finding = finding;
    button.onclick = () => showFinding(finding);
    item.append(button);
    return item;
  });
  $("findings").replaceChildren(...items);
}

// Choices.

function describe(parameter, column) {
  const figure = format(figuresOf(currentMeasure(), parameter)[column]);
  const place = `${about.parameters[parameter]}, ${about.columns[column]}`;
  $("readout").textContent = `${place}: ${about.measures[currentMeasure()]} ${figure}`;
}

function select(parameter, column) {
  Object.assign(state, { parameter, column });
  const [scroller, top] = [$("scroller"), rowOf(parameter) * state.rowHeight];
  if (top >= 0 && (top + state.rowHeight <= scroller.scrollTop || top >= scroller.scrollTop + scroller.clientHeight)) {
    scroller.scrollTop = top - scroller.clientHeight / 2;
  }
  for (const button of $("findings").querySelectorAll("button")) {
    button.setAttribute("aria-current", button.finding.parameter === parameter && button.finding.column === column);
  }
  [drawMap, drawLoss, drawCurves].forEach((draw) => draw());
  describe(parameter, column);
}

function redraw() {
  [readTheme, buildRows, drawAxis, drawLegend].forEach((step) => step());
  select(state.parameter, state.column);
}

function showFinding({ parameter, column, shownBy }) {
  const measure = about.measures.indexOf(shownBy);
  if (offered.includes(measure)) $("measure").value = measure;
  Object.assign(state, { parameter, column });
  redraw();
}

// Calls `act` with the parameter that a cell shows, if there is such a cell.
function withCell(row, column, act) {
  if (row >= 0 && row < state.rows.length && column >= 0 && column < columnCount) {
    act(state.cells.owners[row * columnCount + column], column);
  }
}

function withCellAt(event, act) {
  const { left, each } = columnsLayout();
  const column = event.offsetX < left ? state.column : Math.floor((event.offsetX - left) / each);
  withCell(Math.floor((event.offsetY + $("scroller").scrollTop) / state.rowHeight), column, act);
}

function onKey(event) {
  const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (!move) return;
  event.preventDefault();
  withCell(Math.max(0, rowOf(state.parameter) + move[0]), state.column + move[1], select);
}

function start() {
  document.title = `${about.title.split("/").pop()} · ckptfs`;
  Object.assign($("title"), { textContent: about.title.split("/").slice(-2).join("/"), title: about.title });
  $("verdict").textContent = `${about.verdict}.`;
  $("verdict").classList.toggle("alarm", about.findings.some((finding) => finding.score !== 0));
  $("notes").append(...about.notes.slice(0, MOST_LISTED).map((note) => element("li", note)));
  $("loss").hidden = !about.losses.length;
  document.querySelector("main").hidden = !offered.length;
  if (!offered.length) return;
  $("measure").append(...offered.map((measure) => new Option(about.measures[measure], measure)));
  $("grouping").value = about.parameters.length > 40 ? "layers" : "tensors";
  for (const id of ["measure", "scale", "grouping"]) $(id).onchange = redraw;
  $("filter").oninput = () => (listFindings(), redraw());
  $("scroller").onscroll = drawMap;
  $("map").onmousemove = (event) => withCellAt(event, describe);
  $("map").onmouseleave = () => describe(state.parameter, state.column);
  $("map").onclick = (event) => withCellAt(event, select);
  $("map").onkeydown = onKey;
  addEventListener("resize", redraw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  listFindings();
  showFinding(about.findings[0] ?? { parameter: 0, column: isRun ? columnCount - 1 : 0 });
}

start();
