// What the parts of the page share. Text from the trace enters the document only as textContent.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

const colours = {
  forward: "#6ba7e8", backward: "#f0a05a", optimizer: "#6fc48c", calls: "#c3c9d4", "your spans": "#e9d36f",
  recording: "#7fd1cf", building: "#c7a3e8", compiling: "#ee8f9c", communication: "#c9ad8c", miss: "#d7263d",
};
const kindOfCategory = new Map(Object.entries({
  user: "your spans", record: "recording", hash: "recording", build: "building", pass: "building", load: "building",
  compile: "compiling", collective: "communication", transfer: "communication", wait: "communication",
}));

const argument = (subject, key) => subject.args.find(([name]) => name === key)?.[1];
const kindOfRole = (role) => (role === "backward" || role === "optimizer" ? role : "forward");

function kindOf(subject) {
  if (subject.category === "cache" && argument(subject, "reason")) return "miss";
  if (subject.category === "instruction") return kindOfRole(argument(subject, "role"));
  return kindOfCategory.get(subject.category) ?? "calls";
}

for (const subject of data.subjects) subject.kind = kindOf(subject);
for (const track of data.tracks) {
  const fields = track.slices;
  track.slices = Array.from({length: fields.length / 4}, (_, i) => ({
    start: fields[4 * i], duration: fields[4 * i + 1], depth: fields[4 * i + 2], subject: data.subjects[fields[4 * i + 3]],
  }));
}

/** A row below the instructions, on which each unbroken run of one module's instructions is one slice. */
function moduleSlices(slices) {
  const subjects = new Map();
  const runs = [];
  let previous;
  for (const slice of slices) {
    const name = slice.subject.category === "instruction" && argument(slice.subject, "module");
    const key = `${slice.subject.kind} ${name}`;
    if (name && !subjects.has(key)) subjects.set(key, {category: "module", name, args: [], kind: slice.subject.kind});
    const subject = name ? subjects.get(key) : undefined;
    if (subject && subject !== previous) runs.push({start: slice.start, depth: slice.depth + 1, subject});
    if (subject) runs.at(-1).duration = slice.start + slice.duration - runs.at(-1).start;
    previous = subject;
  }
  data.subjects = data.subjects.concat([...subjects.values()]);
  return runs;
}
for (const track of data.tracks) {
  track.slices = track.slices.concat(moduleSlices(track.slices)).sort((a, b) => a.start - b.start);
}
const allSlices = data.tracks.flatMap((track) => track.slices);

function add(parent, tag, attributes = {}, text = "") {
  const child = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  child.textContent = text;
  return parent.appendChild(child);
}

const rounded = (number) => String(Number(number.toPrecision(3)));
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);

/** The factor and the name of the largest unit that `value` reaches. */
function unitFor(value, base, names) {
  const power = Math.min(Math.max(Math.floor(Math.log(value) / Math.log(base)) || 0, 0), names.length - 1);
  return [base ** power, names[power]];
}
const timeUnit = (nanoseconds) => unitFor(nanoseconds, 1000, ["ns", "µs", "ms", "s"]);
const byteUnit = (bytes) => unitFor(bytes, 1024, ["B", "KiB", "MiB", "GiB"]);
const inUnit = (value, [factor, name]) => `${rounded(value / factor)} ${name}`;
const formatTime = (nanoseconds) => (nanoseconds ? inUnit(nanoseconds, timeUnit(nanoseconds)) : "0");
const formatBytes = (bytes) => inUnit(bytes, byteUnit(bytes));

/** At most about `count` round numbers from `low` to `high`. */
function ticks(low, high, count) {
  const least = (high - low) / Math.max(count, 1);
  const step = [1, 2, 5, 10].map((m) => m * 10 ** Math.floor(Math.log10(least))).find((s) => s >= least);
  const first = Math.ceil(low / step);
  return Array.from({length: Math.floor(high / step) - first + 1}, (_, i) => (first + i) * step);
}

function fillLegend(id, entries) {
  byId(id).replaceChildren();
  for (const [name, colour] of entries) {
    const entry = add(byId(id), "span");
    add(entry, "i").style.background = colour;
    add(entry, "span", {}, name);
  }
}

/** Shows `lines` beside the pointer, or nothing if there are none. */
function showTooltip(event, lines) {
  const tooltip = byId("tooltip");
  tooltip.hidden = !lines;
  if (!lines) return;
  tooltip.replaceChildren();
  for (const line of lines) add(tooltip, "div", {}, line);
  const place = (at, size, room) => `${Math.max(at + 14 + size < room ? at + 14 : at - 14 - size, 0)}px`;
  tooltip.style.left = "0";
  tooltip.style.left = place(event.clientX, tooltip.offsetWidth, innerWidth - 16);
  tooltip.style.top = place(event.clientY, tooltip.offsetHeight, innerHeight);
}

function explainOnHover(element, linesAt) {
  element.onpointermove = (event) => showTooltip(event, linesAt(event));
  element.onpointerleave = (event) => showTooltip(event, null);
}

function describe({start, duration, subject}) {
  const lines = [subject.name, `${subject.category}, ${duration ? formatTime(duration) + " " : ""}at ${(start / 1e9).toFixed(6)} s`];
  for (const [name, value] of subject.args) {
    const rate = duration && {flops: "GFLOP/s", bytes: "GB/s"}[name];
    lines.push(`${name}: ${value}` + (typeof rate === "string" ? ` (${rounded(value / duration)} ${rate})` : ""));
  }
  return lines;
}

