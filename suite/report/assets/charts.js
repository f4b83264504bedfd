// The two charts of a case, as figures for plotly.js. A null is a number that was not finite.

// Curves that agree lie on one another, so each has a shape of its own as well as a colour.
const SHAPES = [
  ["circle-open", "○"], ["diamond", "◆"], ["square-open", "□"],
  ["x", "✖"], ["star-open", "☆"], ["cross", "✚"],
];
const MAX_MARKERS = 60;

const token = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
// Plotly reads tags in names.
const inert = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

function series(number, label, steps, values) {
  const colours = token("series").split(/\s+/);
  const colour = colours[number % colours.length];
  const [symbol, sign] = SHAPES[number % SHAPES.length];
  const trace = {
    ...broken(steps, values),
    name: inert(label),
    mode: steps.length > MAX_MARKERS ? "lines" : "lines+markers",
    line: { color: colour, width: number ? 1.6 : 2.6, dash: number ? "dash" : "solid" },
    marker: { symbol, size: number % 2 ? 7 : 11 + number, line: { width: number % 2 ? 0 : 1.6 } },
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
    ...curves.map((curve, number) => {
      const label = curve.label + (curve.loads.length ? ", resumed" : "");
      return series(number, label, curve.steps, curve.losses);
    }),
    ...events(saves, 1, "triangle-down", "▼", "saved", token("soft")),
    ...events(loads, 0, "triangle-up", "▲", "resumed", token("ink")),
    ...notFinite(curves, "losses"),
  ];
  const shapes = [...new Set(loads)].map((step) => ({
    type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, layer: "below",
    line: { color: token("soft"), width: 1, dash: "dot" },
  }));
  return { parts, shapes, yaxis: { hoverformat: ".9g" } };
}

// A log scale has no zero, so zero gets a line of its own below the smallest value.
function gapFigure(comparisons) {
  const all = comparisons.flatMap((each) => [...each.gaps, ...each.bounds]);
  const powers = all.filter((value) => value > 0).map(Math.log10);
  const low = Math.floor(powers.length ? powers.reduce((a, b) => Math.min(a, b)) : -8);
  const high = Math.floor(powers.length ? powers.reduce((a, b) => Math.max(a, b)) : -8) + 1;
  const stride = Math.ceil((high - low) / 6);
  const zero = 10 ** (low - stride);
  const lifted = (values) => values.map((value) => (value === 0 ? zero : value));
  const told = (steps, values) => broken(steps, values.map(brief)).y;

  const parts = comparisons.flatMap(({ label, steps, gaps, bounds }, number) => {
    const gap = series(number, label, steps, lifted(gaps));
    Object.assign(gap.trace, { text: told(steps, gaps), hovertemplate: "%{text}" });
    const bound = {
      ...broken(steps, lifted(bounds)), text: told(steps, bounds), hovertemplate: "%{text}",
      name: "bound", mode: "lines", line: { color: token("ink"), width: 1.4, dash: "dot" },
    };
    return [{ trace: bound }, gap];
  });
  const exact = comparisons.every((each) => each.bounds.every((bound) => bound === 0));
  parts.push({ key: { sign: "┈┈", colour: token("ink"), label: exact ? "bound: must be 0" : "bound" } });
  parts.push(...notFinite(comparisons, "gaps"));

  const hasZero = all.includes(0);
  const ticks = hasZero ? [[zero, "0"]] : [];
  for (let power = low; power <= high; power += stride) ticks.push([10 ** power, `1e${power}`]);
  const yaxis = {
    type: "log",
    range: [low - stride * (hasZero ? 1.4 : 0.3), high + stride * 0.3],
    tickvals: ticks.map(([value]) => value),
    ticktext: ticks.map(([, text]) => text),
  };
  return { parts, yaxis };
}

function draw(target, { parts, shapes, yaxis }) {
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
    xaxis: { ...axis, title: { text: "step", standoff: 6 }, showgrid: false, dtick: last <= 14 ? 1 : null },
    yaxis: { ...axis, ...yaxis },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    margin: { l: 40, r: 8, t: 8, b: 36 },
    font: { family: "system-ui, sans-serif", size: 11.5, color: token("soft") },
    paper_bgcolor: token("card"),
    plot_bgcolor: token("card"),
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { namelength: -1, bordercolor: token("line"), font: { color: token("ink") } },
  };
  return Plotly.newPlot(target, traces, layout, { responsive: true, displayModeBar: false });
}
