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
const precise = formatter({ maximumSignificantDigits: 4 });
const short = formatter({ notation: "compact", maximumSignificantDigits: 3 });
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
  const size = () => ({ width: parent.clientWidth, height: 116 });
  const plot = new uPlot(
    {
      ...size(),
      padding: [8, 32, 0, 0],
      cursor: { y: false, drag: { x: false }, sync: { key: "all" } },
      scales: { y: fromZero ? { range: (plot, low, high) => [0, high * 1.1 || 1] } : {} },
      axes: [
        { ...axis, size: 22, space: 80, grid: { show: false }, values: clock },
        { ...axis, size: 52, space: 26, values: (plot, ticks) => ticks.map(format) },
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

const drawReturns = chart(byId("return-chart"), [["mean return", "green"]], short, { fromZero: false });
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
    const blocked = Object.entries(table.blocked).filter(([, seconds]) => seconds >= 2);
    fill(
      facts,
      make("h3", "", table.name),
      make("p", "quiet", `${table.sampler}, ${whole(table.inserts)} in, ${whole(table.samples)} out`),
      meter,
      make("p", "", `${whole(table.size)} of ${whole(table.max_size)} ${table.unit}`),
      ...blocked.map(([side, t]) => make("span", "badge warning", `blocks ${side} for ${duration(t)}`)),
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
  const shown = findings.slice(0, MOST_FINDINGS);
  if (findings.length > shown.length) {
    shown.push({ level: "note", headline: `And ${findings.length - shown.length} more`, detail: "" });
  }
  const line = (x) => make("p", `finding ${x.level}`, make("strong", "", x.headline), x.detail);
  fill(byId("findings"), ...shown.map(line));
  document.title = `${shown[0].headline} · replaysvc`;
}

function showActors({ actors, actor_counts, now }) {
  const counts = Object.entries(actor_counts).filter(([, count]) => count);
  const badge = (state, text) => make("span", `badge ${state}`, text);
  fill(byId("actor-counts"), ...counts.map(([state, n]) => badge(state, `${whole(n)} ${state}`)));
  const cells = (actor) => [
    actor.name,
    badge(actor.state, actor.state),
    whole(actor.steps),
    rate(actor.steps_per_second),
    whole(actor.episodes),
    precise(actor.mean_return),
    precise(actor.mean_length),
    whole(actor.policy_version),
    `${duration(now - actor.last_seen)} ago`,
  ];
  const row = (actor) => make("tr", "", ...cells(actor).map((cell) => make("td", "", cell)));
  fill(byId("actors"), ...actors.map(row));
  const more = counts.reduce((sum, [, count]) => sum + count, 0) - actors.length;
  const none = actors.length ? "" : "No adder has reported. Stock Reverb writers do not.";
  fill(byId("more-actors"), more ? `And ${whole(more)} more: replaysvc status --json lists all.` : none);
}

function showFacts(id, facts) {
  const pair = ([name, value, tone]) => [make("dt", "", name), make("dd", tone, value)];
  fill(byId(id), ...facts.filter(Boolean).flatMap(pair));
}

function showServer({ server, now }) {
  const { checkpoints: saves, journal, last_loss: loss } = server;
  fill(byId("uptime"), `${location.host}, up ${duration(server.uptime_seconds)}`);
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
    ["Restarts", `${server.crashes} crashes, ${server.repairs} repairs`],
    loss && ("unjournaled_items" in loss ? ["Recovered", ago(loss)] : ["Last loss", ago(loss), "warning"]),
  ]);
}

function show(data) {
  const { findings, history, server, tables } = data;
  const isTroubled = findings.some((finding) => finding.level !== "note");
  const [inserts, samples] = ["inserts", "samples"].map((side) =>
    tables.reduce((sum, table) => sum + table[`${side}_per_second`], 0),
  );
  const detail = `${rate(inserts)} inserts and ${rate(samples)} samples a second.`;
  const flowing = { level: "fine", headline: "Data is flowing", detail };
  const leads = !isTroubled && (inserts + samples > 0 || !findings.length);
  showFindings(leads ? [flowing, ...findings] : findings);
  fill(byId("return"), precise(history.returns.findLast((value) => value !== null)));
  fill(byId("steps"), rate(data.steps_per_second));
  fill(byId("memory"), `${bytes(server.memory_bytes)} of ${bytes(server.memory_limit_bytes)}`);
  drawReturns(history.time, history.returns);
  drawSteps(history.time, history.steps);
  drawMemory(history.time, history.memory);
  showTables(data);
  showActors(data);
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
  document.querySelector("main").classList.toggle("stale", !data);
  setTimeout(refresh, PERIOD_MS);
  if (data) show(data);
}

refresh();
