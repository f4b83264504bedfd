// The charts of a case, as figures for plotly.js. A null is a number that was not finite.

// Curves that agree lie on one another, so each has a shape of its own as well as a colour.
const SHAPES = [
  ["circle-open", "○"], ["diamond", "◆"], ["square-open", "□"],
  ["x", "✖"], ["star-open", "☆"], ["cross", "✚"],
];
const MAX_MARKERS = 60;

const token = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

function series(number, label, steps, values) {
  const colours = token("series").split(/\s+/);
  const colour = colours[number % colours.length];
  const [symbol, sign] = SHAPES[number % SHAPES.length];
  const trace = {
    ...broken(steps, values),
    // Plotly would read tags in a label, so labels go only in our own legend.
    hovertemplate: "%{y:.9g}<extra></extra>",
    mode: steps.length > MAX_MARKERS ? "lines" : "lines+markers",
    line: { color: colour, width: number ? 1.6 : 2.4, dash: number ? "6px,5px" : "solid" },
    marker: { symbol, size: number % 2 ? 7 : 10 + (number % SHAPES.length), line: { width: number % 2 ? 0 : 1.6 } },
  };
  return { trace, key: { sign, colour, label } };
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
    marker: { symbol, size: 10, color: colour }, hovertemplate: `${label}<extra></extra>`,
  };
  return [{ trace, key: { sign, colour, label } }];
}

function notFinite(lines, name) {
  const steps = lines.flatMap((line) => line.steps.filter((_, at) => line[name][at] === null));
  return events(steps, 0.95, "x", "✖", "not finite", token("red"));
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
function gapFigure(comparisons, curves) {
  const styles = stylesOf(comparisons, curves);
  const all = comparisons.flatMap((each) => [...each.gaps, ...each.bounds]);
  const powers = all.filter((value) => value > 0).map(Math.log10);
  const low = Math.floor(powers.length ? powers.reduce((a, b) => Math.min(a, b)) : -8);
  const high = Math.floor(powers.length ? powers.reduce((a, b) => Math.max(a, b)) : -8) + 1;
  const stride = Math.ceil((high - low) / 6);
  const zero = 10 ** (low - stride);
  const lifted = (values) => values.map((value) => (value === 0 ? zero : value));
  const told = (steps, values) => ({
    text: broken(steps, values.map(brief)).y,
    hovertemplate: "%{text}<extra></extra>",
  });

  const parts = distinctBounds(comparisons).map(({ steps, bounds }) => ({
    trace: {
      ...broken(steps, lifted(bounds)), ...told(steps, bounds),
      name: "bound", mode: steps.length > 1 ? "lines" : "markers",
      line: { color: token("ink"), width: 1.6, dash: "dot" },
      marker: { symbol: "line-ew-open", size: 40 },
    },
  }));
  comparisons.forEach(({ label, steps, gaps }, number) => {
    parts.push(series(styles[number], label, steps, lifted(gaps)));
    Object.assign(parts.at(-1).trace, told(steps, gaps));
  });
  const exact = comparisons.every((each) => each.bounds.every((bound) => bound === 0));
  parts.push({ key: { sign: "┈┈", colour: token("ink"), label: exact ? "bound: must be 0" : "bound" } });
  parts.push(...notFinite(comparisons, "gaps"));

  const hasZero = all.includes(0);
  const ticks = hasZero ? [[zero, "0"]] : [];
  for (let power = low; power <= high; power += stride) {
    ticks.push([10 ** power, power ? `1e${power}` : "1"]);
  }
  const yaxis = {
    type: "log",
    range: [low - stride * (hasZero ? 1.4 : 0.3), high + stride * 0.3],
    tickvals: ticks.map(([value]) => value),
    ticktext: ticks.map(([, text]) => text),
  };
  return { parts, yaxis };
}

// One step of a port, place by place. It is the chart of gaps, with places in the place of steps.
function layerFigure(places) {
  const kinds = new Map(places.map(({ where }) => [where, []]));
  places.forEach(({ where }, at) => kinds.get(where).push(at));
  const comparisons = [...kinds].map(([label, steps]) => ({
    label, steps, gaps: steps.map((at) => places[at].gap), bounds: steps.map((at) => places[at].bound),
  }));
  const { parts, yaxis } = gapFigure(comparisons, []);
  const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");
  for (const { trace } of parts.filter((part) => part.trace?.text)) {
    if (trace.name === "bound") {
      Object.assign(trace, { mode: "markers", hovertemplate: "bound %{text}<extra></extra>" });
      trace.marker = { symbol: "line-ew-open", size: 8, color: token("ink") };
    } else {
      Object.assign(trace, { mode: "markers", text: trace.x.map((at, n) => `${plain(places[at].key)}: ${trace.text[n]}`) });
      Object.assign(trace.marker, { color: trace.line.color, size: 7 });
    }
  }
  const first = places.findIndex(({ gap, bound }) => gap === null || (bound !== null && gap > bound));
  const line = { color: token("red"), width: 1.6 };
  const shapes = first < 0 ? [] : [{ type: "line", x0: first, x1: first, yref: "paper", y0: 0, y1: 1, layer: "below", line }];
  if (first >= 0) parts.push({ key: { sign: "│", colour: line.color, label: `first beyond its bound: ${places[first].key}` } });
  const title = { text: "in the order of the step", standoff: 6, font: { size: 12 } };
  return { parts, shapes, yaxis, xaxis: { title, showticklabels: false } };
}

// `onZoom` hears whether the chart shows anything but its first view.
async function draw(target, figure, onZoom) {
  const { parts, shapes, xaxis, yaxis } = structuredClone(figure); // Plotly writes each zoom into it
  if (!window.Plotly) {
    const script = document.createElement("script");
    script.text = document.getElementById("plotly").text;
    document.head.append(script);
  }
  const traces = parts.flatMap((part) => part.trace ?? []);
  const last = traces.flatMap((trace) => trace.x).reduce((a, b) => Math.max(a, b), 0);
  const axis = { gridcolor: token("line"), zeroline: false, automargin: true };
  const layout = {
    shapes,
    xaxis: { ...axis, title: { text: "step", standoff: 6, font: { size: 12 } }, showgrid: false, dtick: last <= 14 ? 1 : null, ...xaxis },
    yaxis: { ...axis, ticksuffix: " ", ...yaxis },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    margin: { l: 40, r: 8, t: 8, b: 36 },
    font: { family: "system-ui, sans-serif", size: 11.5, color: token("soft") },
    paper_bgcolor: token("card"),
    plot_bgcolor: token("card"),
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { bordercolor: token("line"), font: { color: token("ink") } },
  };
  // Plotly's own tip on how to zoom out would show behind the panel.
  const config = { responsive: true, displayModeBar: false, showTips: false, doubleClick: "reset" };
  await Plotly.newPlot(target, traces, layout, config);
  const view = () => [target.layout.xaxis, target.layout.yaxis].map((each) => each.autorange || each.range).join();
  const whole = view();
  target.on("plotly_relayout", () => onZoom(view() !== whole));
  onZoom(false);
}
