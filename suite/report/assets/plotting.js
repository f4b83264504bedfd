// Draws a figure of charts.js with plotly.js, and keeps its ticks and its tooltip right.

const MAX_TICKS = 7, MAX_STEP_TICKS = 14;

function multiples(stride, from, to) {
  const first = Math.ceil(from / stride);
  return Array.from({ length: Math.floor(to / stride) - first + 1 }, (_, n) => (first + n) * stride);
}

// Round values between two powers of ten, as [value, text]. There are some in every range.
function logTicks(from, to) {
  const powers = multiples(Math.ceil((to - from) / MAX_TICKS), from, to);
  if (powers.length > 1) return powers.map((power) => [10 ** power, power ? `1e${power}` : "1"]);
  const [low, high] = [10 ** from, 10 ** to];
  const unit = 10 ** Math.floor(Math.log10((high - low) / 2));
  const stride = [unit, 2 * unit, 5 * unit].find((each) => (high - low) / each <= 5);
  const text = (value) => Number(value.toPrecision(12)).toExponential().replace("e+", "e");
  return multiples(stride, low, high).map((value) => [value, text(value)]);
}

// `zero` is the power of ten at which a gap of 0 is drawn, if there is one.
function gapTicks(zero, [from, to]) {
  const showsZero = zero !== null && from <= zero && zero <= to;
  // No other tick may crowd the line of 0, or stand below it.
  const lowest = showsZero ? zero + (to - from) / 12 : from;
  const ticks = [...(showsZero ? [[10 ** zero, "0"]] : []), ...(lowest < to ? logTicks(lowest, to) : [])];
  return { "yaxis.tickvals": ticks.map(([value]) => value), "yaxis.ticktext": ticks.map(([, text]) => text) };
}

// Steps are whole numbers, so a zoom between two of them is widened to show both.
function stepTicks([from, to]) {
  const changes = { "xaxis.dtick": to - from <= MAX_STEP_TICKS ? 1 : null };
  if (Math.ceil(from) > to) changes["xaxis.range"] = [Math.floor(from) - 0.1, Math.ceil(to) + 0.1];
  return changes;
}

function fitTicks(target, figure) {
  const { xaxis, yaxis } = target.layout;
  const gaps = yaxis.type === "log" ? gapTicks(figure.zero, yaxis.range) : {};
  return Plotly.update(target, {}, { ...stepTicks(xaxis.range), ...gaps }); // which is no relayout
}

function keyed({ sign, colour }, text) {
  const swatch = element("i", "", sign);
  swatch.style.color = colour;
  return element("span", "", swatch, text);
}

// Plotly's own tooltip takes each trace's nearest point, and so mixes steps. This one has one step.
function addTooltip(target, { parts, places }) {
  const tooltip = Object.assign(element("div", "tooltip"), { hidden: true });
  target.querySelector(".tooltip")?.remove();
  target.append(tooltip);
  target.on("plotly_hover", ({ points, xvals: [pointer] }) => {
    const { x, xaxis } = points.reduce((a, b) => (Math.abs(b.x - pointer) < Math.abs(a.x - pointer) ? b : a));
    const rows = parts.flatMap(({ key, tips = [] }) =>
      tips.filter(([at]) => at === x).map(([, text]) => keyed(key, text)),
    );
    tooltip.replaceChildren(element("b", "", places ? places[x] : `step ${x}`), ...rows);
    // It stands in the other half of the chart, where it hides nothing that is pointed at.
    tooltip.classList.toggle("left", x > (xaxis.range[0] + xaxis.range[1]) / 2);
    tooltip.hidden = false;
  });
  for (const event of ["plotly_unhover", "plotly_relayout"]) target.on(event, () => (tooltip.hidden = true));
}

// `onZoom` hears whether the chart shows anything but its first view.
async function draw(target, figure, onZoom) {
  const { parts, shapes, xaxis, yaxis } = structuredClone(figure); // Plotly writes each zoom into it
  if (!window.Plotly) {
    const script = document.createElement("script");
    script.text = document.getElementById("plotly").text;
    document.head.append(script);
  }
  const traces = parts.flatMap((part) => part.trace ?? []).map((trace) => ({ hoverinfo: "none", ...trace }));
  const axis = { gridcolor: token("line"), zeroline: false, automargin: true };
  const spike = { showspikes: true, spikemode: "across", spikethickness: 1, spikedash: "solid", spikecolor: token("soft") };
  const layout = {
    shapes,
    xaxis: { ...axis, ...spike, title: { text: "step", standoff: 6, font: { size: 12 } }, showgrid: false, ...xaxis },
    yaxis: { ...axis, ticksuffix: " ", ...yaxis },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    margin: { l: 40, r: 8, t: 8, b: 36 },
    font: { family: "system-ui, sans-serif", size: 11.5, color: token("soft") },
    paper_bgcolor: token("card"),
    plot_bgcolor: token("card"),
    showlegend: false,
    // A large model has several places to a pixel, so the height must help to choose one.
    hovermode: figure.places ? "closest" : "x",
  };
  // Plotly's own tip on how to zoom out would show behind the panel.
  const config = { responsive: true, displayModeBar: false, showTips: false, doubleClick: "reset" };
  await Plotly.newPlot(target, traces, layout, config);
  if (!target.isConnected) return; // another case was opened meanwhile
  const view = () => [target.layout.xaxis, target.layout.yaxis].map((each) => each.autorange || each.range).join();
  const whole = view();
  addTooltip(target, figure);
  target.on("plotly_relayout", () => fitTicks(target, figure).then(() => onZoom(view() !== whole)));
  await fitTicks(target, figure);
  onZoom(false);
}
