// One case in full. Whatever comes from the results goes in as text, never as markup.

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const section = (title, ...children) => element("section", "", element("h3", "", title), ...children);

function brief(number) {
  if (number === null) return "not finite";
  return number === 0 ? "0" : number.toExponential(1).replace("e+", "e");
}

function share({ gap, bound }) {
  if (gap === null || !bound) return "";
  const ratio = gap / bound;
  if (ratio <= 1) return `${Number((100 * ratio).toPrecision(2))}%`;
  return `${Number(ratio.toPrecision(3)).toLocaleString("en")}×`;
}

// The addresses in an expectation's reason become links.
function linked(text) {
  return text.split(/(https?:\/\/[^\s<>"')]*[^\s<>"').,;:])/).map((piece, at) =>
    at % 2 ? Object.assign(element("a", "", piece), { href: piece, rel: "noreferrer" }) : piece,
  );
}

function facts(result) {
  const { closest } = result;
  const near = closest && result.status === "pass" && share(closest);
  const pairs = [
    ["status", result.status],
    ["not restored", result.lost.join(", ")],
    ["time", result.seconds ? `${result.seconds.toFixed(1)} s` : ""],
    ["device", result.device],
    ["transport", result.transport],
    ["workarounds", result.workarounds.join(", ")],
    ["nearest to its bound", near && `${near}: ${closest.key}, step ${closest.step}`],
  ].filter(([, value]) => value);
  const pair = ([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value));
  return element("dl", "", ...pairs.map(pair));
}

function diagnosis({ status, message, notes }) {
  const texts = [...new Set([message, ...notes])].filter(Boolean);
  // Indented lines are a traceback, or something else that must keep its shape.
  const blocks = texts.flatMap((text) =>
    text.includes("\n  ")
      ? element("pre", "", ...linked(text))
      : text.split("\n").map((line) => element("p", "", ...linked(line))),
  );
  return blocks.length && element("div", `callout ${status}`, ...blocks);
}

function chart(title, figure) {
  const target = element("div", "chart");
  const keys = figure.parts.flatMap((part) => part.key ?? []).map(({ sign, colour, label }) => {
    const swatch = element("i", "", sign);
    swatch.style.color = colour;
    return element("span", "", swatch, label);
  });
  // The rest of the case shows first, since the first chart has to load the library.
  setTimeout(() => target.isConnected && draw(target, figure), 20);
  return section(title, target, element("div", "legend", ...keys));
}

function gapChart(comparisons, curves) {
  const gaps = comparisons.flatMap((each) => each.gaps);
  const bounds = comparisons.flatMap((each) => each.bounds);
  if ([...gaps, ...bounds].some((value) => value !== 0)) {
    return chart("Gap in the loss, against its bound", gapFigure(comparisons, curves));
  }
  const count = `The gap is 0 in all ${gaps.length} losses compared`;
  const labels = [...new Set(comparisons.map((each) => each.label))];
  return section(
    "Gap in the loss",
    element("div", "identical", element("b", "", "Bit for bit"), count),
    element("div", "legend", ...labels.map((label) => element("span", "", label))),
  );
}

function charts({ curves, gaps }) {
  const compared = gaps.filter((each) => each.steps.length);
  const drawn = [
    curves.length && chart("Loss", lossFigure(curves)),
    compared.length && gapChart(compared, curves),
  ].filter(Boolean);
  return drawn.length && element("div", "charts", ...drawn);
}

function tensors(differences) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const rows = differences.map((each) => {
    const times = share(each) && ` (${share(each)} the bound)`;
    const bound = each.bound === 0 ? "must be 0" : brief(each.bound);
    return row("td", [each.key, each.step, brief(each.gap) + times, bound, each.where]);
  });
  const head = element("thead", "", row("th", ["state", "step", "gap", "bound", "where"]));
  const table = element("table", "", head, element("tbody", "", ...rows));
  return rows.length && section(`State that differs (${rows.length})`, element("div", "tensors", table));
}

function command(title, text) {
  if (!text) return null;
  const [code, button] = [element("code", "", text), element("button", "", "Copy")];
  button.onclick = async () => {
    getSelection().selectAllChildren(code); // all that can be done where there is no clipboard
    await navigator.clipboard?.writeText(text).then(() => (button.textContent = "Copied"), () => {});
  };
  return section(title, element("div", "command", code, button));
}

function logs(result) {
  const each = Object.entries(result.logs).map(([name, text], _, all) => {
    const details = element("details", "", element("summary", "", name), element("pre", "", text));
    details.open = all.length === 1 && result.status !== "pass";
    return details;
  });
  return each.length && section("The end of each log", ...each);
}

function showCase(article, result) {
  article.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
  const parts = [
    element("h2", "", element("span", `mark ${result.status}`, MARKS[result.status]), result.id),
    facts(result),
    diagnosis(result),
    charts(result),
    command("Repeat it", result.repeat),
    tensors(result.differences),
    command("Its logs, histories and checkpoints", result.folder),
    logs(result),
  ];
  article.replaceChildren(...parts.filter(Boolean));
}
