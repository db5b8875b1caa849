// Draws the report. Whatever comes from the profile goes in as a text node, and is looked up in a
// Map, so that no name can become markup or meet a property of Object.

/**
 * The first two are `ProfileCandidate` and `ProfileEntry` in src/profile/summary.rs.
 * @typedef {{kernel: string, parameters: object, sample_seconds: number[], chosen: boolean,
 *   trusted: boolean, rejection: ?string}} Candidate
 * @typedef {{device: string, operation: string, problem: string, choice: ?string,
 *   seconds: ?number, flops: number, bytes: number, candidates: Candidate[]}} Entry
 * @typedef {Entry & {label: string, dimensions: Map<string, string>}} Shape
 * @typedef {Candidate & {name: string, order: number, sorted: number[], time: number}} Trial
 *   `time` is Infinity where there is no sample.
 * @typedef {{title: string, place: (value: any) => number, ticks: any[],
 *   format: (value: any) => string}} Axis `place` gives 0 at one end and 1 at the other.
 * @typedef {Node | string} Content
 */

/** With fewer operations than this for each byte, memory sets the pace, as in output.rs. */
const COMPUTE_BOUND = 4;
const PAGE_ROWS = 100;
const MAX_TICKS = 7;
/** An outline for each colour, so that colour is never the only cue. The last is for the rest. */
const MARKS = [
  "M-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0",
  "M-4.5-4.5h9v9h-9z",
  "M0-6L6 5H-6z",
  "M0-6L6 0L0 6L-6 0z",
  "M0 6L6-5H-6z",
  "M-2-6h4v4h4v4h-4v4h-4v-4h-4v-4h4z",
  "M-5-2h10v4h-10z",
];

/** @type {(id: string) => any} */
const byId = (id) => document.getElementById(id);
const naturalOrder = new Intl.Collator("en", { numeric: true }).compare;

/** @type {{entries: Entry[], quarantines: Record<string, string>[]}} */
const profile = JSON.parse(byId("data").textContent);

const view = {
  /** @type {Shape[]} Those of the device and the operation. */
  shapes: [],
  /** @type {Shape[]} Those of them that pass the filter. */
  shown: [],
  /** @type {Shape | undefined} */
  picked: undefined,
  page: 0,
};

// Figures

/** @type {<T, K>(items: T[], key: (item: T) => K) => Map<K, T[]>} */
function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    const name = key(item);
    if (!groups.has(name)) groups.set(name, []);
    groups.get(name).push(item);
  }
  return groups;
}

/** @type {<T>(items: T[], key: (item: T) => string) => string[]} */
const commonestFirst = (items, key) =>
  [...groupBy(items, key)].sort((a, b) => b[1].length - a[1].length).map(([name]) => name);

/** @type {<T>(items: T[]) => T[]} */
const distinct = (items) => [...new Set(items)];

/** @type {(sorted: number[]) => number} */
const lowerMedian = (sorted) => sorted[(sorted.length - 1) >> 1] ?? Infinity;

/** @type {(a: Trial, b: Trial) => number} */
const fasterFirst = (a, b) => a.time - b.time || a.order - b.order;

/** @type {(count: number, noun: string) => string} */
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** @type {(value: number) => string} */
const threeDigits = (value) => value.toFixed([100, 10, 1].filter((bound) => value < bound).length);

/** @type {(seconds: ?number, digits?: (value: number) => string) => string} */
function formatTime(seconds, digits = threeDigits) {
  if (!seconds || seconds === Infinity) return "–";
  const step = [1, 1e-3, 1e-6].filter((unit) => seconds < unit * 0.9995).length;
  return `${digits(seconds * 1000 ** step)} ${["s", "ms", "µs", "ns"][step]}`;
}

/** @type {(shape: Shape, seconds: ?number) => string} */
function formatSpeed({ flops, bytes }, seconds) {
  if (!bytes || !seconds || seconds === Infinity) return "–";
  if (flops < COMPUTE_BOUND * bytes) return `${threeDigits(bytes / seconds / 1e9)} GB/s`;
  const rate = flops / seconds / 1e9;
  return rate < 1000 ? `${threeDigits(rate)} GFLOP/s` : `${threeDigits(rate / 1000)} TFLOP/s`;
}

/** @type {(entry: Entry) => Shape} */
function toShape(entry) {
  const label = entry.problem.slice(entry.operation.length).trim();
  const words = [...label.matchAll(/([^ =]+)=(\S*)/g)];
  const dimensions = new Map(words.map(([, name, value]) => [name, value]));
  return { ...entry, label: label || entry.problem, dimensions };
}

/**
 * A problem's name leaves out a scalar or a type that has its default.
 * @type {(shape: Shape, name: string) => string}
 */
const dimension = (shape, name) => shape.dimensions.get(name) ?? "default";

/** @type {(shape: Shape) => string | undefined} */
const winningKernel = (shape) => shape.candidates.find((candidate) => candidate.chosen)?.kernel;

/** @type {(candidate: Candidate, index: number) => Trial} */
function toTrial(candidate, index) {
  const settings = Object.entries(candidate.parameters).map(([name, value]) => `${name}=${value}`);
  const name = [candidate.kernel, ...settings].join(" ");
  // A time of zero is below the clock's resolution, and the runtime leaves it out too.
  const sorted = candidate.sample_seconds.filter((time) => time > 0).sort((a, b) => a - b);
  return { ...candidate, name, order: index + 1, sorted, time: lowerMedian(sorted) };
}

// Axes

/** @type {<T>(ticks: T[]) => T[]} */
const thin = (ticks) => ticks.filter((_, at) => at % Math.ceil(ticks.length / MAX_TICKS) === 0);

/** @type {(values: number[]) => number[]} */
const range = (values) => [Math.min, Math.max].map((end) => values.reduce((a, b) => end(a, b)));

/** @type {(low: number, high: number) => (value: number) => number} */
const logScale = (low, high) => (value) =>
  low === high ? 0.5 : Math.log(value / low) / Math.log(high / low);

/**
 * Ticks at the first set of multiples of the base's powers that gives three, or else at the ends.
 * @type {(title: string, values: number[], base: number, format: Axis["format"]) => Axis}
 */
function logAxis(title, values, base, format) {
  const [low, high] = range(values);
  const [first, last] = [low, high].map((end) => Math.floor(Math.log2(end) / Math.log2(base)));
  const powers = Array.from({ length: last - first + 1 }, (_, at) => base ** (first + at));
  const choices = (base === 10 ? [[1], [1, 2, 5], [1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8]] : [[1]])
    .map((multiples) => powers.flatMap((power) => multiples.map((times) => times * power)))
    .map((ticks) => ticks.filter((tick) => tick >= low && tick <= high));
  const ticks = choices.find((choice) => choice.length >= 3) ?? distinct([low, high]);
  return { title, place: logScale(low, high), ticks: thin(ticks), format };
}

/**
 * It spans at least a factor of two, or noise would look like progress.
 * @type {(times: number[]) => Axis}
 */
function timeAxis(times) {
  const [low, high] = range(times);
  const room = Math.max(1.1, Math.sqrt((2.1 * low) / high));
  /** @type {Axis["format"]} */
  const format = (time) => formatTime(time, (value) => String(+value.toPrecision(3)));
  return logAxis("time", [low / room, high * room], 10, format);
}

/** @type {(title: string, values: any[]) => Axis} */
function evenAxis(title, values) {
  const places = new Map(values.map((value, at) => [value, (at + 0.5) / values.length]));
  return { title, place: (value) => places.get(value) ?? 0, ticks: thin(values), format: String };
}

/** @type {(values: string[]) => boolean} */
const areSizes = (values) => values.every((value) => /^[1-9]\d{0,18}$/.test(value));

/** @type {(name: string) => string[]} */
const valuesOf = (name) => distinct(view.shapes.map((shape) => dimension(shape, name)));

/**
 * Flags, types and zero have no logarithm, so such values are spaced evenly.
 * @type {(name: string) => Axis}
 */
function dimensionAxis(name) {
  const values = valuesOf(name);
  if (!areSizes(values)) return evenAxis(name, values.sort(naturalOrder));
  /** @type {Axis["format"]} */
  const format = (size) => (size >= 2 ** 20 && size % 2 ** 20 === 0 ? `${size / 2 ** 20}Mi` : size);
  return logAxis(name, values.map(Number), 2, format);
}

// Elements

/** @type {(tag: string, className: string, ...content: Content[]) => HTMLElement} */
function html(tag, className, ...content) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...content);
  return element;
}

/** @type {(tag: string, attributes: object, ...content: Content[]) => SVGElement} */
function svg(tag, attributes, ...content) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...content);
  return element;
}

/** @type {(text: string) => HTMLElement} */
const note = (text) => html("p", "note", text);

/**
 * A column is a heading and the class of its cells.
 * @type {(columns: [Content, string][], rows: Content[][]) => HTMLTableElement}
 */
function table(columns, rows) {
  const element = document.createElement("table");
  const headings = columns.map(([heading, kind]) => html("th", kind, heading));
  element.createTHead().append(html("tr", "", ...headings));
  const body = element.createTBody();
  for (const cells of rows) {
    body.append(html("tr", "", ...cells.map((cell, at) => html("td", columns[at][1], cell))));
  }
  return element;
}

/**
 * Not `scrollIntoView`, which would move the whole page.
 * @type {(id: string, selector: string) => void}
 */
function scrollToRow(id, selector) {
  const [box, row] = [byId(id), byId(id).querySelector(selector)];
  const isFar = row && row.offsetTop + row.offsetHeight > box.clientHeight;
  box.scrollTop = isFar ? row.offsetTop - box.clientHeight / 2 : 0;
}

/**
 * A column of marks on one log scale. A mark is a class, a time, and maybe a time to reach to.
 * @param {number[]} times What the scale must hold. A mark is cut off at its end.
 */
function timeColumn(times) {
  const [low, slowest] = times.length ? range(times) : [0, 0];
  const high = Math.max(slowest, low * 2);
  /** @type {(time: number) => number} */
  const place = (time) => Math.min(1, logScale(low, high)(time));
  /** @type {(mark: [string, number, number?]) => HTMLElement} */
  const draw = ([kind, from, to = from]) => {
    const mark = html("span", kind);
    mark.style.left = `${100 * place(from)}%`;
    mark.style.width = `${100 * (place(to) - place(from))}%`;
    return mark;
  };
  const ends = [low, high].map((end) => formatTime(end));
  return {
    heading: () => html("div", "ends", ...ends.map((end) => html("span", "", end))),
    /** @type {(marks: [string, number, number?][]) => HTMLElement} */
    cell: (marks) => html("div", "strip", ...marks.map(draw)),
  };
}

/**
 * Fills an element with a grid, drawn at its true width so that the text keeps its size.
 * @type {(id: string, height: number, across: Axis, up: Axis, label: string) =>
 *   {plot: SVGElement, x: Axis["place"], y: Axis["place"]}}
 */
function chart(id, height, across, up, label) {
  const width = byId(id).clientWidth;
  const [left, right, top, bottom, inset] = [56, width - 4, 20, height - 36, 20];
  /** @type {Axis["place"]} */
  const x = (value) => left + inset + across.place(value) * (right - left - 2 * inset);
  /** @type {Axis["place"]} */
  const y = (value) => bottom - inset / 2 - up.place(value) * (bottom - top - inset);
  const plot = svg("svg", { class: "chart", width, height, role: "img", "aria-label": label });
  /** @type {(text: string, x: number, y: number, anchor: string, kind?: string) => void} */
  const write = (text, x, y, anchor, kind = "") =>
    plot.append(svg("text", { x, y, "text-anchor": anchor, class: kind }, text));
  for (const tick of across.ticks) {
    plot.append(svg("line", { x1: x(tick), x2: x(tick), y1: top, y2: bottom }));
    write(across.format(tick), x(tick), bottom + 14, "middle");
  }
  for (const tick of up.ticks) {
    plot.append(svg("line", { x1: left, x2: right, y1: y(tick), y2: y(tick) }));
    write(up.format(tick), left - 6, y(tick) + 4, "end");
  }
  write(across.title, (left + right) / 2, height - 5, "middle", "title");
  write(up.title, left - 6, 12, up.title.length > 6 ? "middle" : "end", "title");
  byId(id).replaceChildren(plot);
  return { plot, x, y };
}

/**
 * Keeps the selection if it is still on offer.
 * @type {(id: string, names: string[]) => void}
 */
function offer(id, names) {
  const kept = byId(id).value;
  byId(id).replaceChildren(...names.map((name) => new Option(name, name, false, name === kept)));
}

// The shapes of an operation

/** @type {(shape: Shape) => string} */
const winner = (shape) =>
  (byId("colour").value === "kernel" ? winningKernel(shape) : shape.choice) ?? "no choice yet";

/** @type {(series: number, attributes?: object) => SVGElement} */
const seriesMark = (series, attributes) =>
  svg("path", { d: MARKS[series], class: `mark series-${series}`, ...attributes });

/**
 * The marks go to the commonest winners of all the shapes, so that a filter changes no colour.
 * @returns {(shape: Shape) => number} An index into `MARKS`.
 */
function drawLegend() {
  const names = commonestFirst(view.shapes, winner);
  const rest = MARKS.length - 1;
  const marks = new Map(names.map((name, at) => [name, Math.min(at, rest)]));
  /** @type {(shape: Shape) => number} */
  const seriesOf = (shape) => marks.get(winner(shape)) ?? rest;
  if (names.length > MARKS.length) names[rest] = plural(names.length - rest, "other");
  const groups = [...groupBy(view.shown, seriesOf)].sort((a, b) => a[0] - b[0]);
  const items = groups.map(([series, shapes]) => {
    const icon = svg("svg", { viewBox: "-6 -6 12 12", "aria-hidden": true }, seriesMark(series));
    return html("li", "", icon, names[series], html("span", "note", ` (${shapes.length})`));
  });
  byId("legend").replaceChildren(...items);
  return seriesOf;
}

/** @type {() => void} */
function drawMap() {
  const seriesOf = drawLegend();
  const [across, up] = [byId("across").value, byId("up").value];
  // With one dimension to show, the other axis is free for the time.
  const byTime = across === up;
  const shapes = view.shown.filter((shape) => !byTime || shape.seconds);
  if (!across || !shapes.length) {
    byId("map").replaceChildren();
    byId("map-note").textContent = across ? "No timed shape to draw." : "One shape, so no map.";
    return;
  }
  /** @type {(shape: Shape) => any} */
  const height = (shape) => (byTime ? shape.seconds : dimension(shape, up));
  const upAxis = byTime ? timeAxis(shapes.map(height)) : dimensionAxis(up);
  const label = "The winner at each shape. The table of shapes has the same facts.";
  const { plot, x, y } = chart("map", 336, dimensionAxis(across), upAxis, label);
  const points = groupBy(shapes, (shape) => `${x(dimension(shape, across))} ${y(height(shape))}`);
  const scale = Math.max(0.4, Math.min(1.2, 12 / Math.sqrt(points.size)));
  const ring = svg("circle", { class: "ring", r: 5 + 4 * scale, visibility: "hidden" });
  for (const [point, together] of points) {
    // Shapes that differ only off the axes share a point, which gets a mark for each winner.
    const groups = [...groupBy(together, seriesOf)].sort((a, b) => a[0] - b[0]);
    const columns = Math.ceil(Math.sqrt(groups.length));
    const rows = Math.ceil(groups.length / columns);
    groups.forEach(([series, group], at) => {
      const dx = 12 * scale * ((at % columns) - (columns - 1) / 2);
      const dy = 12 * scale * (Math.floor(at / columns) - (rows - 1) / 2);
      const transform = `translate(${point}) translate(${dx} ${dy})`;
      const mark = seriesMark(series, { transform: `${transform} scale(${scale})` });
      const lines = group.slice(0, 8).map((shape) => `${shape.label}: ${shape.choice ?? "–"}`);
      if (group.length > lines.length) lines.push(`and ${group.length - lines.length} more`);
      mark.append(svg("title", {}, lines.join("\n")));
      const picked = group.findIndex((shape) => shape === view.picked);
      mark.onclick = () => reveal(group[(picked + 1) % group.length]);
      plot.append(mark);
      if (picked < 0) return;
      ring.setAttribute("transform", transform);
      ring.removeAttribute("visibility");
    });
  }
  plot.append(ring);
  byId("map-note").textContent =
    points.size < shapes.length
      ? "Several shapes share a point. Click a mark again for its next one."
      : "Click a mark to pick its shape.";
}

/** @type {() => void} */
function drawShapes() {
  const [first, total] = [view.page * PAGE_ROWS, view.shown.length];
  const shapes = view.shown.slice(first, first + PAGE_ROWS);
  const span = total > PAGE_ROWS ? `${first + 1}–${first + shapes.length} of ` : "";
  byId("count").textContent = span + plural(total, "shape");
  byId("pager").hidden = total <= PAGE_ROWS;
  byId("previous").disabled = first === 0;
  byId("next").disabled = first + PAGE_ROWS >= total;
  // Radio buttons make the table one stop for Tab, with the arrow keys to move in it.
  const radios = shapes.map((shape) =>
    Object.assign(document.createElement("input"), {
      type: "radio",
      name: "shape",
      checked: shape === view.picked,
      onchange: () => pick(shape),
    }),
  );
  const rows = shapes.map((shape, at) => [
    html("label", "", radios[at], shape.label),
    shape.choice ?? "–",
    formatTime(shape.seconds),
    formatSpeed(shape, shape.seconds),
  ]);
  const list = table(
    [["shape", "name"], ["choice", "name"], ["time", "number"], ["speed", "number"]],
    rows,
  );
  radios.forEach((radio, at) => {
    list.tBodies[0].rows[at].onclick = () => {
      radio.focus();
      radio.click();
    };
  });
  byId("shapes").replaceChildren(total ? list : note("No shape passes the filter."));
  scrollToRow("shapes", "tr:has(:checked)");
}

// The candidates of a shape

/** @type {(shape: Shape, trials: Trial[]) => void} */
function drawCandidates(shape, trials) {
  // One stalled sample must not squeeze all the others into a corner.
  const column = timeColumn(
    trials.flatMap(({ sorted, time }) => sorted.map((sample) => Math.min(sample, 2 * time))),
  );
  /** @type {(trial: Trial) => Content} */
  const spread = ({ sorted, time }) => {
    if (!sorted.length) return "";
    // Fewer than four samples have no middle half.
    const [last, quarter] = [sorted.length - 1, sorted.length >> 2];
    const cell = column.cell([
      ["whisker", sorted[0], sorted[last]],
      quarter ? ["box", sorted[quarter], sorted[last - quarter]] : ["box", time],
      ["tick", time],
    ]);
    const ends = distinct([sorted[0], sorted[last]].map((end) => formatTime(end)));
    cell.title = ends.join(" to ");
    cell.role = "img";
    return cell;
  };
  const rows = trials.map((trial) => [
    trial.name,
    formatTime(trial.time),
    spread(trial),
    String(trial.sorted.length),
    formatSpeed(shape, trial.time),
    trial.chosen ? "chosen" : trial.trusted ? "trusted" : "unproven",
  ]);
  const list = table(
    [
      ["candidate", "name"],
      ["time", "number"],
      [column.heading(), "plot"],
      ["samples", "number"],
      ["speed", "number"],
      ["standing", "word"],
    ],
    rows,
  );
  trials.forEach((trial, at) => list.tBodies[0].rows[at].classList.toggle("chosen", trial.chosen));
  byId("candidates").replaceChildren(rows.length ? list : note("None that may serve."));
  scrollToRow("candidates", "tr.chosen");
}

/** @type {(timed: Trial[], tried: number) => void} */
function drawCurve(timed, tried) {
  if (!timed.length) return byId("curve").replaceChildren(note("Nothing is timed yet."));
  const orders = Array.from({ length: tried }, (_, at) => at + 1);
  const step = [1, 2, 5, 10, 20, 50].find((step) => tried / step <= MAX_TICKS) ?? 100;
  const ticks = thin(orders.filter((order) => order % step === 0));
  const across = { ...evenAxis("candidates tried", orders), ticks };
  const up = timeAxis(timed.map((trial) => trial.time));
  const inOrder = [...timed].sort((a, b) => a.order - b.order);
  const [first, fastest] = [inOrder[0], timed[0]];
  const label =
    `From ${formatTime(first.time)} to ${formatTime(fastest.time)} ` +
    `at candidate ${fastest.order} of ${tried}`;
  const { plot, x, y } = chart("curve", 264, across, up, label);
  let best = first.time;
  let path = `M${x(first.order)} ${y(best)}`;
  for (const { name, order, time } of inOrder) {
    best = Math.min(best, time);
    path += `H${x(order)}V${y(best)}`;
    const title = svg("title", {}, `${name}: ${formatTime(time)}`);
    plot.append(svg("circle", { class: "trial", cx: x(order), cy: y(time), r: 3.5 }, title));
  }
  plot.append(svg("path", { class: "best", d: `${path}H${x(tried)}` }));
}

/**
 * A table for each parameter that was timed at two values or more.
 * @type {(timed: Trial[]) => HTMLElement[]}
 */
function parameterTables(timed) {
  const column = timeColumn(timed.map((trial) => trial.time));
  const settings = timed.flatMap(({ parameters, time }) =>
    Object.entries(parameters).map(([name, value]) => ({ name, value: String(value), time })),
  );
  return [...groupBy(settings, (setting) => setting.name)].flatMap(([name, uses]) => {
    const values = [...groupBy(uses, (use) => use.value)];
    if (values.length < 2) return [];
    values.sort(([a], [b]) => +a - +b || naturalOrder(a, b));
    const rows = values.map(([value, group]) => [
      value,
      column.cell(group.map(({ time }) => ["dot", time])),
      formatTime(group[0].time),
      `${threeDigits(group[0].time / timed[0].time)}×`,
    ]);
    return table(
      [[name, ""], [column.heading(), "plot"], ["best", "number"], ["ratio", "number"]],
      rows,
    );
  });
}

/** @type {(timed: Trial[]) => void} */
function drawEffects(timed) {
  // Kernels are kept apart, since one name can mean different things in two of them.
  const kernels = [...groupBy(timed, (trial) => trial.kernel)].flatMap(([kernel, trials]) => {
    const tables = parameterTables(trials);
    const summary = html("summary", "", `${kernel}: ${plural(trials.length, "variant")} timed`);
    return tables.length ? html("details", "", summary, html("div", "parameters", ...tables)) : [];
  });
  kernels[0]?.setAttribute("open", "");
  const caption = kernels.length
    ? "A dot is a variant with that value, and the ratio is to the kernel's best. " +
      "The other parameters vary too."
    : "No parameter was timed at two values.";
  byId("effects").replaceChildren(...kernels, note(caption));
}

/** @type {(shape: Shape, timed: Trial[]) => string} */
function verdict(shape, timed) {
  const rejected = shape.candidates.filter((candidate) => candidate.rejection !== null).length;
  const tried = `${plural(shape.candidates.length, "candidate")} tried, ${rejected} rejected.`;
  if (shape.choice === null) return `No choice yet. ${tried}`;
  if (!shape.seconds) return `This device's choice is ${shape.choice}, untimed. ${tried}`;
  const figures = [formatTime(shape.seconds), formatSpeed(shape, shape.seconds)];
  const first = timed.find((trial) => trial.order === 1 && !trial.chosen);
  if (first) figures.push(`${threeDigits(first.time / shape.seconds)}× as fast as the first one`);
  const known = figures.filter((text) => text !== "–").join(", ");
  const isBeaten = timed.some((trial) => !trial.chosen && trial.time < (shape.seconds ?? 0));
  const caveat = isBeaten ? " A faster one needs a proof and a clear lead." : "";
  return `This device's choice is ${shape.choice}: ${known}. ${tried}${caveat}`;
}

/** @type {(shape: Shape) => Content[]} */
function otherDevices({ device, problem }) {
  const isRival = (entry) => entry.problem === problem && entry.device !== device && entry.seconds;
  return profile.entries
    .filter(isRival)
    .sort((a, b) => a.seconds - b.seconds)
    .map((entry) => note(`${formatTime(entry.seconds)} with ${entry.choice} on ${entry.device}`));
}

/** @type {() => void} */
function drawDetail() {
  const shape = view.picked;
  byId("detail").hidden = !shape;
  if (!shape) return;
  const trials = shape.candidates.map(toTrial);
  // A wrong kernel is often a fast one, so its time must not count as a best.
  const allowed = trials.filter((trial) => trial.rejection === null).sort(fasterFirst);
  const timed = allowed.filter((trial) => trial.sorted.length);
  const rejected = trials.flatMap(({ name, rejection }) =>
    rejection === null ? [] : [[name, rejection]],
  );
  byId("problem").textContent = shape.problem;
  byId("verdict").textContent = verdict(shape, timed);
  byId("elsewhere").replaceChildren(...otherDevices(shape));
  byId("listed").textContent = `(${allowed.length})`;
  drawCandidates(shape, allowed);
  drawCurve(timed, trials.length);
  drawEffects(timed);
  const list = table([["candidate", "name"], ["why", "message"]], rejected);
  byId("rejected").replaceChildren(rejected.length ? list : note("None."));
}

/** @type {() => void} */
function drawQuarantines() {
  const rows = profile.quarantines.map((one) => [one.candidate, one.device, one.evidence]);
  const list = table([["candidate", "name"], ["device", "name"], ["evidence", "message"]], rows);
  byId("quarantines").replaceChildren(rows.length ? list : note("None."));
}

// What the controls do

/** @type {(shape: Shape | undefined) => void} */
function pick(shape) {
  view.picked = shape;
  drawDetail();
  drawMap();
}

/**
 * Picks a shape, and turns the table to it.
 * @type {(shape: Shape | undefined) => void}
 */
function reveal(shape) {
  view.page = shape ? Math.floor(view.shown.indexOf(shape) / PAGE_ROWS) : 0;
  pick(shape);
  drawShapes();
}

/** @type {() => void} */
function applyFilter() {
  /** @type {string[]} */
  const words = byId("filter").value.toLowerCase().split(/[\s,]+/);
  view.shown = view.shapes.filter((shape) => {
    const text = ` ${shape.label} ${shape.choice ?? ""} `.toLowerCase();
    // A setting must match whole, or n=64 would find n=640.
    return words.every((word) => text.includes(/.=./.test(word) ? ` ${word} ` : word));
  });
  // The shape that was searched the most has the most to show.
  const [fullest] = [...view.shown].sort((a, b) => b.candidates.length - a.candidates.length);
  reveal(view.shown.find((shape) => shape === view.picked) ?? fullest);
}

/** @type {() => Entry[]} */
const deviceEntries = () => profile.entries.filter(({ device }) => device === byId("device").value);

/** @type {() => void} */
function chooseOperation() {
  const entries = deviceEntries().filter(({ operation }) => operation === byId("operation").value);
  view.shapes = entries.map(toShape).sort((a, b) => naturalOrder(a.label, b.label));
  const names = distinct(view.shapes.flatMap((shape) => [...shape.dimensions.keys()]));
  const varying = names.filter((name) => valuesOf(name).length > 1);
  varying.sort((a, b) => +areSizes(valuesOf(b)) - +areSizes(valuesOf(a)));
  ["across", "up"].forEach((id, at) => {
    offer(id, varying);
    byId(id).selectedIndex = Math.min(at, varying.length - 1);
    byId(id).parentElement.hidden = varying.length <= 2;
  });
  // Where one kernel wins everywhere, its parameters are what there is to see.
  const kernels = distinct(view.shapes.map(winningKernel).filter(Boolean));
  byId("colour").value = kernels.length > 1 ? "kernel" : "variant";
  byId("filter").value = "";
  applyFilter();
}

/** @type {() => void} */
function chooseDevice() {
  offer("operation", commonestFirst(deviceEntries(), (entry) => entry.operation));
  chooseOperation();
}

/** @type {(pages: number) => void} */
function turn(pages) {
  view.page += pages;
  drawShapes();
}

drawQuarantines();
byId("empty").hidden = profile.entries.length > 0;
if (profile.entries.length) {
  byId("pickers").hidden = byId("overview").hidden = false;
  byId("device").onchange = chooseDevice;
  byId("operation").onchange = chooseOperation;
  byId("filter").oninput = applyFilter;
  for (const id of ["across", "up", "colour"]) byId(id).onchange = drawMap;
  byId("previous").onclick = () => turn(-1);
  byId("next").onclick = () => turn(1);
  offer("device", commonestFirst(profile.entries, (entry) => entry.device));
  chooseDevice();
  // A phone reports a resize as its bars slide away, which must not reset what is open.
  let width = innerWidth;
  onresize = () => {
    if (width !== innerWidth) pick(view.picked);
    width = innerWidth;
  };
}
