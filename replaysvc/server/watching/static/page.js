// Names come from users. They enter the page only as text nodes, through `make` and `fill`.

const PERIOD_MS = 1000;
const PATIENCE_MS = 5000;
const MOST_FINDINGS = 6;

const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

// Leaves alone what has not changed, so that text can be selected.
function fill(parent, ...children) {
  const nodes = make("div", "", ...children).childNodes;
  const old = parent.childNodes;
  if (nodes.length !== old.length) return parent.replaceChildren(...nodes);
  [...nodes].forEach((node, i) => node.isEqualNode(old[i]) || old[i].replaceWith(node));
}

const formatter = (options) => {
  const format = new Intl.NumberFormat("en", options);
  return (value) => (value === null || value === undefined ? "–" : format.format(value));
};
const whole = formatter({ maximumFractionDigits: 0 });
const precise = formatter({ maximumSignificantDigits: 4, maximumFractionDigits: 0, roundingPriority: "morePrecision" });
const short = formatter({ notation: "compact", maximumSignificantDigits: 3 });
const percent = formatter({ style: "percent" });
// Ticks keep all their digits, so that no two read the same.
const [plainTick, compactTick] = ["standard", "compact"].map((notation) =>
  formatter({ notation, maximumSignificantDigits: 10 }),
);
const numberTicks = (ticks) => ticks.map(ticks.some((x) => x % 1000) ? plainTick : compactTick);
const plural = (count, one, many) => `${whole(count)} ${count === 1 ? one : many}`;
const rate = (value) => (value >= 100 ? whole(value) : short(value));

function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log10(count || 1) / 3));
  return `${precise(+(count / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function duration(seconds) {
  for (const [unit, length] of [["days", 86400], ["h", 3600], ["min", 60]]) {
    if (seconds >= 2 * length) return `${Math.floor(seconds / length)} ${unit}`;
  }
  return `${Math.max(0, Math.round(seconds))} s`;
}

// `lines` are pairs of a label and a colour. Returns a function that takes the data.
function chart(parent, lines, format, { fromZero = true } = {}) {
  const axis = {
    stroke: () => colour("quiet"),
    font: "11px system-ui, sans-serif",
    grid: { stroke: () => colour("line"), width: 1 },
    ticks: { show: false },
  };
  const clock = (plot, times, index, space, step) =>
    times.map((time) => {
      const date = new Date(time * 1000);
      if (step >= 86400) return date.toLocaleDateString([], { month: "short", day: "numeric" });
      return date.toTimeString().slice(0, step < 60 ? 8 : 5);
    });
  const axisWidth = (plot, labels) => Math.max(52, ...(labels ?? []).map((x) => 10 + 7 * x.length));
  const size = () => ({ width: parent.clientWidth, height: 116 });
  const plot = new uPlot(
    {
      ...size(),
      padding: [8, 32, 0, 0],
      cursor: { y: false, drag: { x: false }, sync: { key: "all" } },
      scales: { y: fromZero ? { range: (plot, low, high) => [0, high * 1.1 || 1] } : {} },
      axes: [
        { ...axis, size: 22, space: 80, grid: { show: false }, values: clock },
        { ...axis, size: axisWidth, space: 26, values: (plot, ticks) => (format === bytes ? ticks.map(bytes) : numberTicks(ticks)) },
      ],
      series: [
        { label: "at", value: (plot, t) => (t ? new Date(t * 1000).toTimeString().slice(0, 8) : "") },
        ...lines.map(([label, name]) => ({
          label,
          stroke: () => colour(name),
          fill: fromZero && lines.length === 1 ? () => `${colour(name)}1f` : undefined,
          width: 1.75,
          spanGaps: true,
          points: { show: false },
          value: (plot, value) => (value === null ? "–" : format(value)),
        })),
      ],
    },
    [[], ...lines.map(() => [])],
    parent,
  );
  new ResizeObserver(() => plot.setSize(size())).observe(parent);
  return (...data) => plot.setData(data);
}

const drawReturns = chart(byId("return-chart"), [["mean return", "green"]], precise, { fromZero: false });
const drawSteps = chart(byId("steps-chart"), [["steps/s", "blue"]], short);
const drawMemory = chart(byId("memory-chart"), [["memory", "quiet"]], bytes);

// Returns a function that takes the table, and the times and series of its charts.
function tableCard(hasCharts) {
  const [facts, sizeChart, rateChart] = [0, 1, 2].map(() => make("div", ""));
  const rates = make("span", "");
  const charts = [
    make("div", "", make("h2", "", "Size", make("b", "", "\u00a0")), sizeChart),
    make("div", "", make("h2", "", "Per second", rates), rateChart),
  ];
  byId("tables").append(make("article", "card table", facts, ...(hasCharts ? charts : [rates])));
  const drawSize = hasCharts && chart(sizeChart, [["size", "blue"]], short);
  const drawRates = hasCharts && chart(rateChart, [["in", "blue"], ["out", "orange"]], short);
  return (table, times, series) => {
    const meter = Object.assign(make("meter", ""), { max: table.max_size, value: table.size });
    const blocked = Object.entries(table.blocked).filter(([, seconds]) => seconds >= 2 && table.inserts);
    fill(
      facts,
      make("h3", "", table.name),
      make("p", "quiet", `${table.sampler}, ${whole(table.inserts)} in, ${whole(table.samples)} out`),
      meter,
      make("p", "", `${whole(table.size)} of ${whole(table.max_size)} ${table.unit}`),
      ...blocked.map(([side, t]) => make("span", "badge neutral", `blocks ${side} for ${duration(t)}`)),
    );
    fill(
      rates,
      make("b", "in", `${rate(table.inserts_per_second)} in`),
      "\u2003",
      make("b", "out", `${rate(table.samples_per_second)} out`),
    );
    if (!hasCharts) return;
    drawSize(times, series.size);
    drawRates(times, series.inserts, series.samples);
  };
}

let tableCards = [];
let tableNames = "";

function showTables({ tables, history }) {
  const names = JSON.stringify([tables.map((table) => table.name), history.tables.length]);
  if (names !== tableNames) {
    byId("tables").replaceChildren();
    tableCards = tables.map((table, i) => tableCard(i < history.tables.length));
    tableNames = names;
  }
  tables.forEach((table, i) => tableCards[i](table, history.time, history.tables[i]));
}

function showFindings(findings) {
  const line = (x) => make("p", `finding ${x.level}`, make("strong", "", x.headline), x.detail);
  const others = findings.slice(MOST_FINDINGS);
  fill(byId("findings"), ...findings.slice(0, MOST_FINDINGS).map(line));
  fill(byId("more-findings"), ...others.map(line));
  fill(byId("more").firstChild, `And ${others.length} more`);
  byId("more").hidden = !others.length;
  document.title = `${findings[0].headline} · replaysvc`;
}

// Each column's heading, and how to fill its cells.
const COLUMNS = {
  actors: {
    Steps: (x) => whole(x.steps),
    "Steps/s": (x) => rate(x.steps_per_second),
    Waiting: (x) => percent(x.waiting_share),
    Episodes: (x) => whole(x.episodes),
    Return: (x) => precise(x.mean_return),
    Length: (x) => precise(x.mean_length),
    Version: (x) => whole(x.policy_version),
  },
  learners: {
    Tables: (x) => x.tables.join(", "),
    Samples: (x) => whole(x.samples),
    "Samples/s": (x) => rate(x.samples_per_second),
    Waiting: (x) => percent(x.waiting_share),
    "Steps behind": (x) => whole(x.steps_behind),
  },
};

function showMembers(role, data, ifNone) {
  const [members, counts] = [data[role], Object.entries(data.states[role])];
  const badge = (state, text) => make("span", `badge ${state}`, text);
  fill(byId(`${role}-states`), ...counts.map(([state, n]) => badge(state, `${whole(n)} ${state}`)));
  const columns = Object.entries({
    Name: (x) => x.name,
    State: (x) => badge(x.state, x.state),
    ...COLUMNS[role],
    "Last seen": (x) => `${duration(data.now - x.last_seen)} ago`,
  });
  const head = make("tr", "", ...columns.map(([heading]) => make("th", "", heading)));
  const row = (x) => make("tr", "", ...columns.map(([, cell]) => make("td", "", cell(x))));
  fill(byId(role), head, ...members.map(row));
  byId(role).parentElement.hidden = !members.length;
  const more = counts.reduce((sum, [, count]) => sum + count, 0) - members.length;
  const rest = more ? `And ${whole(more)} more: replaysvc status --json lists all.` : "";
  fill(byId(`${role}-note`), members.length ? rest : ifNone);
}

function showFacts(id, facts) {
  const pair = ([name, value, tone]) => [make("dt", "", name), make("dd", tone, value)];
  fill(byId(id), ...facts.filter(Boolean).flatMap(pair));
}

function showServer({ server, now }) {
  const { checkpoints: saves, journal, last_loss: loss } = server;
  const weights = Object.entries(server.weights).map(([name, x]) => [
    name,
    x.version ? `version ${whole(x.version)}, ${bytes(x.bytes)}, ${duration(x.age_seconds)} old` : "none yet",
  ]);
  showFacts("weights", weights.length ? weights : [["None declared", ""]]);
  const newest = saves?.path ? `${duration(saves.age_seconds)} old, ${bytes(saves.bytes)}` : "none yet";
  const ago = ({ until }) => `${duration(now - until)} ago`;
  showFacts("durability", [
    saves ? ["Checkpoint", saves.in_progress ? "saving now" : newest] : ["Checkpoints", "nothing is kept"],
    saves && ["Saves", `${saves.saved} made, ${saves.failures} failed`, saves.error ? "stalled" : ""],
    ["Journal", journal ? `${bytes(journal.bytes)}, ${journal.lag_seconds.toFixed(1)} s behind` : "off"],
    journal?.error && ["Journal error", journal.error, "stalled"],
    server.log_error && ["Log error", server.log_error, "stalled"],
    ["Restarts", `${plural(server.crashes, "crash", "crashes")}, ${plural(server.repairs, "repair", "repairs")}`],
    loss && ("unjournaled_items" in loss ? ["Recovered", ago(loss)] : ["Last loss", ago(loss), "warning"]),
    loss?.unjournaled_items && ["Maybe lost", `up to ${plural(loss.unjournaled_items, "item", "items")}`, "warning"],
  ]);
}

function show(data) {
  const { history, server } = data;
  showFindings(data.findings);
  fill(byId("return"), precise(history.returns.findLast((value) => value !== null)));
  fill(byId("steps"), rate(data.steps_per_second));
  fill(byId("memory"), `${bytes(server.memory_bytes)} of ${bytes(server.memory_limit_bytes)}`);
  const hasReturns = history.returns.some((value) => value !== null);
  byId("return-chart").hidden = !hasReturns;
  byId("no-returns").hidden = hasReturns;
  drawReturns(history.time, history.returns);
  drawSteps(history.time, history.steps);
  drawMemory(history.time, history.memory);
  showTables(data);
  showMembers("actors", data, "No adder has reported. Stock Reverb writers do not.");
  showMembers("learners", data, "No reader has reported. Stock Reverb readers do not.");
  showServer(data);
}

let answeredAt = Date.now();

async function refresh() {
  let data;
  try {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    data = await (await fetch(`${byId("range").value}.json`, { signal })).json();
    answeredAt = Date.now();
  } catch {
    const detail = `Nothing has come for ${duration((Date.now() - answeredAt) / 1000)}. What is below is old.`;
    showFindings([{ level: "stalled", headline: "The server does not answer", detail }]);
  }
  document.querySelector("main").classList.toggle("stale", !data?.is_serving);
  const state = data?.is_serving ? `up ${duration(data.server.uptime_seconds)}` : "not serving";
  fill(byId("uptime"), `${location.host}, ${data ? state : "no answer"}`);
  setTimeout(refresh, PERIOD_MS);
  if (data) show(data);
}

// The range is kept in the address, so that a reload or a link shows the same.
byId("range").value = location.hash === "#whole" ? "whole" : "recent";
byId("range").addEventListener("change", ({ target }) => location.replace(`#${target.value}`));
refresh();
