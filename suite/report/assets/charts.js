// The charts of a case, as figures for plotly.js. A null is a number that was not finite.
// Each part of a figure may have a `trace`, a `key` for the legend, and `tips`: the tooltip's text
// at each x. Plotly would read tags in a label, so users' text goes only into the last two.

// Curves that agree lie on one another, so each has a shape of its own as well as a colour.
// The events' shapes are not among these. With six colours, no pair of the two repeats before 78.
const SHAPES = [
  ["circle-open", "○"], ["diamond", "◆"], ["square-open", "□"], ["cross", "✚"], ["star-open", "☆"],
  ["circle", "●"], ["diamond-open", "◇"], ["square", "■"], ["triangle-left-open", "◁"], ["star", "★"],
  ["triangle-right-open", "▷"], ["triangle-left", "◀"], ["hexagon-open", "⬡"],
];
const MAX_MARKERS = 60;

const token = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

function seriesColour(number) {
  const colours = token("series").split(/\s+/);
  return colours[number % colours.length];
}

function series(number, label, steps, values, colour = seriesColour(number)) {
  const [symbol, sign] = SHAPES[number % SHAPES.length];
  const isOpen = symbol.endsWith("-open");
  const trace = {
    ...broken(steps, values),
    mode: "lines+markers",
    line: { color: colour, width: number ? 1.6 : 2.4, dash: number ? "6px,5px" : "solid" },
    marker: {
      symbol, color: colour, size: isOpen ? 10 + (number % 6) : 7, line: { width: isOpen ? 1.6 : 0 },
      maxdisplayed: steps.length > MAX_MARKERS ? MAX_MARKERS / 4 : 0,
    },
  };
  const tips = steps.map((step, at) => [step, values[at]?.toPrecision(9) ?? "not finite"]);
  return { trace, key: { sign, colour, label }, tips };
}

// A load can take a run back to an earlier step, and no line should join the two.
function broken(steps, values) {
  const [x, y] = [[], []];
  steps.forEach((step, at) => {
    if (step <= steps[at - 1]) x.push(null), y.push(null);
    x.push(step), y.push(values[at]);
  });
  return { x, y };
}

// Markers along an edge of the chart, for events that have a step and no value.
function events(steps, height, symbol, sign, label, colour) {
  if (!steps.length) return [];
  const x = [...new Set(steps)];
  const trace = {
    x, y: x.map(() => height), yaxis: "y2", name: label, mode: "markers", cliponaxis: false,
    marker: { symbol, size: 10, color: colour },
  };
  return [{ trace, key: { sign, colour, label }, tips: x.map((step) => [step, label]) }];
}

function notFinite(lines, name) {
  const steps = lines.flatMap((line) => line.steps.filter((_, at) => line[name][at] === null));
  // The tooltip has a row for each of these values already.
  return events(steps, 0.92, "x", "✖", "not finite", token("red")).map((part) => ({ ...part, tips: [] }));
}

function lossFigure(curves) {
  const [saves, loads] = ["saves", "loads"].map((name) => curves.flatMap((curve) => curve[name]));
  const parts = [
    ...curves.map(({ label, steps, losses, role }, number) => {
      const span = steps.length > 1 ? `, steps ${steps[0]}–${steps.at(-1)}` : "";
      return series(number, (role && `${role}: `) + label + span, steps, losses);
    }),
    ...events(saves, 1, "triangle-down", "▼", "saved", token("soft")),
    ...events(loads, 0, "triangle-up", "▲", "resumed", token("ink")),
    ...notFinite(curves, "losses"),
  ];
  const shapes = [...new Set(loads)].map((step) => ({
    type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, layer: "below",
    line: { color: token("soft"), width: 1, dash: "dot" },
  }));
  return { parts, shapes };
}

// A phase's first comparison looks like its curve, and any other like no curve.
function stylesOf(comparisons, curves) {
  const taken = new Set();
  let spare = curves.length;
  return comparisons.map(({ label, steps }) => {
    const own = curves.findIndex(
      (curve) => label.startsWith(`${curve.label} against `) && curve.steps[0] === steps[0],
    );
    const number = own < 0 || taken.has(own) ? spare++ : own;
    taken.add(number);
    return number;
  });
}

// Comparisons mostly share their bound, which is then drawn once.
function distinctBounds(comparisons) {
  const drawn = new Set();
  const longestFirst = [...comparisons].sort((a, b) => b.steps.length - a.steps.length);
  return longestFirst.filter(({ steps, bounds }) => {
    const before = drawn.size;
    steps.forEach((step, at) => drawn.add(`${step} ${bounds[at]}`));
    return drawn.size > before;
  });
}

// A log scale has no zero, so zero gets a line of its own below the smallest value.
function logScale(values) {
  const powers = values.filter((value) => value > 0).map(Math.log10);
  const low = Math.floor(powers.length ? powers.reduce((a, b) => Math.min(a, b)) : -8);
  const high = Math.floor(powers.length ? powers.reduce((a, b) => Math.max(a, b)) : -8) + 1;
  const stride = Math.ceil((high - low) / 6);
  const zero = values.includes(0) ? low - stride : null;
  const range = [low - stride * (zero === null ? 0.3 : 1.4), high + stride * 0.3];
  return { zero, yaxis: { type: "log", range }, lift: (value) => (value === 0 ? 10 ** zero : value) };
}

const isBeyond = (gap, bound) => gap === null || (bound !== null && gap > bound);

function gapTip(gap, bound) {
  const text = `gap ${brief(gap)}, ${bound === 0 ? "must be 0" : `bound ${brief(bound)}`}`;
  return isBeyond(gap, bound) ? `${text}: beyond it` : text;
}

// One comparison's gaps. Those beyond their bound are red.
function gapSeries(number, { label, steps, gaps, bounds }, lift, colour) {
  const part = series(number, label, steps, gaps.map(lift), colour);
  const colours = gaps.map((gap, at) => (isBeyond(gap, bounds[at]) ? token("red") : part.key.colour));
  part.trace.marker.color = broken(steps, colours).y;
  part.tips = steps.map((step, at) => [step, gapTip(gaps[at], bounds[at])]);
  return part;
}

// A stem from each bound up to the gap that exceeds it, so that colour is not the only sign.
function stems(comparisons, lift) {
  const [x, y] = [[], []];
  for (const { steps, gaps, bounds } of comparisons) {
    steps.forEach((step, at) => {
      if (gaps[at] === null || !isBeyond(gaps[at], bounds[at])) return;
      x.push(step, step, null), y.push(lift(bounds[at]), lift(gaps[at]), null);
    });
  }
  const [label, colour] = ["beyond its bound", token("red")];
  const trace = { x, y, name: label, mode: "lines", line: { color: colour, width: 1.4 }, hoverinfo: "skip" };
  return x.length ? [{ trace, key: { sign: "┃", colour, label } }] : [];
}

function gapFigure(comparisons, curves) {
  const styles = stylesOf(comparisons, curves);
  const { zero, yaxis, lift } = logScale(comparisons.flatMap((each) => [...each.gaps, ...each.bounds]));
  const exact = comparisons.every((each) => each.bounds.every((bound) => bound === 0));
  const parts = [
    ...distinctBounds(comparisons).map(({ steps, bounds }) => ({
      trace: {
        ...broken(steps, bounds.map(lift)), name: "bound", mode: steps.length > 1 ? "lines" : "markers",
        line: { color: token("ink"), width: 1.6, dash: "dot" },
        marker: { symbol: "line-ew-open", size: 40 },
      },
    })),
    ...comparisons.map((each, number) => gapSeries(styles[number], each, lift)),
    { key: { sign: "┈┈", colour: token("ink"), label: exact ? "bound: must be 0" : "bound" } },
    ...stems(comparisons, lift),
    ...notFinite(comparisons, "gaps"),
  ];
  return { parts, yaxis, zero };
}

// One step of a port, place by place. The shape is the kind of place, and the colour its verdict.
function layerFigure(places) {
  const kinds = new Map(places.map(({ where }) => [where, []]));
  places.forEach(({ where }, at) => kinds.get(where).push(at));
  const comparisons = [...kinds].map(([label, steps]) => ({
    label, steps, gaps: steps.map((at) => places[at].gap), bounds: steps.map((at) => places[at].bound),
  }));
  const { zero, yaxis, lift } = logScale(places.flatMap(({ gap, bound }) => [gap, bound]));
  const points = comparisons.map((each, number) => {
    const part = gapSeries(number, each, lift, token("blue"));
    part.trace.mode = "markers";
    Object.assign(part.trace.marker, { size: 7, maxdisplayed: 0 });
    return part;
  });
  const bounds = {
    x: [...places.keys()], y: places.map(({ bound }) => lift(bound)), name: "bound", mode: "markers",
    marker: { symbol: "line-ew-open", size: 8, color: token("ink") },
  };
  const first = places.findIndex(({ gap, bound }) => isBeyond(gap, bound));
  const parts = [
    ...points,
    { trace: bounds, key: { sign: "—", colour: token("ink"), label: "bound" } },
    ...stems(comparisons, lift),
    ...notFinite(comparisons, "gaps"),
  ];
  if (first >= 0) {
    const label = "first beyond its bound";
    const [mark] = events([first], 1, "triangle-down", "▼", label, token("red"));
    mark.key.label = `${label}: ${places[first].key}`;
    parts.push(mark);
  }
  const title = { text: "in the order of the step", standoff: 6, font: { size: 12 } };
  return { parts, yaxis, zero, xaxis: { title, showticklabels: false }, places: places.map(({ key }) => key) };
}
