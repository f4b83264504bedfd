// One case in full. Whatever comes from the results goes in as text, never as markup.

const TERMS = [
  ["referee", /\breferee\b/, "the same training, computed in NumPy in float64, with no framework"],
  ["portable", /\bportable\b/, "resumed from sameloss's own checkpoint of whole tensors, converted from the framework's"],
  ["perturbed", /\bperturbed\b/, "run again with slightly changed weights, which gives the bounds"],
  ["layout", /\b\d+_\d+_\d+(_(ep\d+|cp\d+|sp))*\b/, "the three numbers are the sizes of tensor, pipeline and data parallelism (TP_PP_DP); ep, cp and sp are expert, context and sequence parallelism"],
];

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const section = (title, ...children) => element("section", "", element("h3", "", title), ...children);

// Not every browser lets the keyboard reach a box that scrolls.
const scrollable = (box) => Object.assign(box, { tabIndex: 0 });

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

// Each name links to its finding, where the report knows of one.
function workarounds(names) {
  const named = names.map((name) =>
    FINDINGS.has(name) ? Object.assign(element("a", "", name), { href: FINDINGS.get(name), rel: "noreferrer" }) : name,
  );
  return names.length && element("span", "", ...named.flatMap((each) => [", ", each]).slice(1));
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
    ["workarounds", workarounds(result.workarounds)],
    ["not proven here", result.unproven.join("; ")],
    ["nearest to its bound", near && `${near}: ${closest.key}, step ${closest.step}`],
  ].filter(([, value]) => value);
  const pair = ([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value));
  return element("dl", "", ...pairs.map(pair));
}

function diagnosis({ status, message, notes }) {
  // A known failure's note quotes a line of the message before it gives the reason.
  const lines = status === "known" ? message.split("\n").map((line) => `${line.trim()} `) : [];
  const unquoted = (note) => note.slice(lines.find((line) => note.startsWith(line))?.length);
  const texts = [...new Set([message, ...notes.map(unquoted)])].filter(Boolean);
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
  const keys = figure.parts.flatMap((part) => part.key ?? []).map((key) => keyed(key, key.label));
  const hint = element("span", "", "Drag to zoom");
  const reset = Object.assign(element("button", "", "Reset zoom"), { hidden: true });
  const onZoom = (zoomed) => ([hint.hidden, reset.hidden] = [zoomed, !zoomed]);
  reset.addEventListener("click", () => draw(target, figure, onZoom));
  // The rest of the case shows first, since the first chart has to load the library.
  setTimeout(() => target.isConnected && draw(target, figure, onZoom), 20);
  return section(title, element("div", "zoom", hint, reset), target, element("div", "legend", ...keys));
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

function layerChart({ layers }) {
  const title = `Gap for each layer in step ${layers[0]?.step}, as a share of the value`;
  return layers.length && element("div", "charts", chart(title, layerFigure(layers)));
}

function glossary({ curves, gaps }) {
  const labels = [...curves, ...gaps].map((each) => each.label).join("\n");
  const lines = TERMS.filter(([, pattern]) => pattern.test(labels)).map(([term, , meaning]) =>
    element("p", "", element("b", "", term), `: ${meaning}`),
  );
  return lines.length && element("div", "terms", ...lines);
}

// `check` compares fingerprints, which tell that a value differs and not by how much.
const isMeasured = ({ gap, bound }) => gap !== null || bound !== 0;

function gapCell(difference) {
  const times = share(difference) && ` (${share(difference)} the bound)`;
  return isMeasured(difference) ? brief(difference.gap) + times : "differs";
}

function tensors(differences) {
  const columns = [["state", ({ key }) => key], ["step", ({ step }) => step]];
  if (differences.some(isMeasured)) {
    columns.push(["gap", gapCell], ["bound", ({ bound }) => (bound === 0 ? "must be 0" : brief(bound))]);
  }
  if (differences.some(({ where }) => where)) columns.push(["where", ({ where }) => where]);
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const rows = differences.map((each) => row("td", columns.map(([, cell]) => cell(each))));
  const head = element("thead", "", row("th", columns.map(([name]) => name)));
  const table = element("table", "", head, element("tbody", "", ...rows));
  return rows.length && section(`State that differs (${rows.length})`, scrollable(element("div", "tensors", table)));
}

function command(title, text) {
  if (!text) return null;
  const [code, button] = [element("code", "", text), element("button", "", "Copy")];
  button.addEventListener("click", async () => {
    getSelection().selectAllChildren(code); // all that can be done where there is no clipboard
    await navigator.clipboard?.writeText(text).then(() => (button.textContent = "Copied"), () => {});
  });
  return section(title, element("div", "command", code, button));
}

// The name of the log that the message points to, if the result has that log.
function blamedLog({ message, logs }) {
  const names = Object.keys(logs);
  const run = message.match(/^The command \((.+?)\)/)?.[1];
  const words = (text) => text.replace(/\W+/g, " ");
  if (run) return names.find((name) => words(name.replace(/^\d+-|\/.*/g, "")) === words(run));
  const [, phase, line = ""] = message.match(/Phase (\d+) \(.*?\): (.*)/) ?? [];
  // A timeout lists every rank, and the first that had not finished is taken.
  const rank = line.match(/stage \d+, rank (\d+)/) ?? message.match(/^Stage \d+, rank (\d+):\n(?! +had finished)/m);
  const file = rank ? `rank-${rank[1]}.log` : "launcher.log";
  return names.find((name) => name.startsWith(`${phase}-`) && name.endsWith(`/${file}`));
}

function logs(title, entries, open) {
  const each = entries.map(([name, text]) => {
    const lines = scrollable(element("pre", "", text));
    const details = element("details", "", element("summary", "", name), lines);
    details.addEventListener("toggle", () => (lines.scrollTop = lines.scrollHeight));
    details.open = open;
    return details;
  });
  return each.length && section(title, ...each);
}

function showCase(heading, article, result) {
  heading.replaceChildren(element("span", `mark ${result.status}`, MARKS[result.status]), result.id);
  article.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
  const known = result.status === "known"; // its reason says more than its traceback
  const blamed = !known && blamedLog(result);
  const others = Object.entries(result.logs).filter(([name]) => name !== blamed);
  const alone = others.length === 1 && !blamed && !known && result.status !== "pass";
  const parts = [
    facts(result),
    diagnosis(result),
    blamed && logs("Where it failed", [[blamed, result.logs[blamed]]], true),
    layerChart(result),
    charts(result),
    glossary(result),
    tensors(result.differences),
    command("Repeat it", result.repeat),
    command("Its logs, histories and checkpoints", result.folder),
    logs(blamed ? "The end of each other log" : "The end of each log", others, alone),
  ];
  article.replaceChildren(...parts.filter(Boolean));
}
