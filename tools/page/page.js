// Fills in the page.

function addTable({title, columns, figures, count, rows}) {
  const firstRows = 10;
  const section = add(byId("tables"), "section", title === "By kernel" || title === "Misses" ? {class: "wide"} : {});
  const heading = add(section, "div", {class: "heading"});
  add(heading, "h2", {}, title);
  const table = add(add(section, "div", {class: "scroller"}), "table");
  const addRow = (tag, cells) => {
    const row = add(table, "tr");
    cells.forEach((text, column) => {
      const cell = add(row, tag, column < figures ? {class: "figure"} : {}, text);
      if (tag !== "td" || columns[column] !== "share") return;
      cell.classList.add("share");
      cell.style.setProperty("--share", text);
    });
  };
  addRow("th", columns);
  for (const cells of rows.slice(0, firstRows)) addRow("td", cells);
  if (rows.length <= firstRows) return;
  const more = add(heading, "button", {}, rows.length < count ? `Show ${rows.length} of ${count}` : `Show all ${count}`);
  more.onclick = () => {
    for (const cells of rows.slice(firstRows)) addRow("td", cells);
    more.remove();
  };
}

/** The calls, shortest first, of the function or span that is repeated and takes the most time. */
function mainCalls() {
  const groups = new Map();
  for (const slice of allSlices) {
    if (slice.subject.category !== "call" && slice.subject.category !== "user") continue;
    if (!groups.has(slice.subject.name)) groups.set(slice.subject.name, []);
    groups.get(slice.subject.name).push(slice);
  }
  const weight = (calls) => (calls.length > 1 ? calls.reduce((sum, call) => sum + call.duration, 0) : 0);
  const calls = [...groups.values()].sort((a, b) => weight(b) - weight(a))[0] ?? [];
  return calls.sort((a, b) => a.duration - b.duration);
}

document.title = `${data.title} - warmfuse profile`;
byId("title").textContent = data.title;
for (const sentence of data.summary) add(byId("summary"), "span", {}, `${sentence} `);
data.tables.forEach(addTable);

const timeline = new Timeline(byId("timeline"));
const kinds = new Set(data.subjects.map((subject) => subject.kind));
fillLegend("timeline-legend", Object.entries(colours).filter(([kind]) => kinds.has(kind)));

const calls = mainCalls();
const wholeCalls = calls.filter((call) => call.start >= data.wholeFrom);
const everything = {start: data.start, duration: data.end - data.start};
byId("typical").onclick = () => timeline.fit(wholeCalls[(wholeCalls.length - 1) >> 1] ?? everything);
byId("slowest").onclick = () => timeline.fit(calls.at(-1) ?? everything);
byId("whole").onclick = () => timeline.fit(everything);
byId("search").oninput = (event) => timeline.highlight(event.target.value);

function showMiss(miss) {
  const holdsMiss = (slice) => slice.start <= miss.start && miss.start <= slice.start + slice.duration;
  const {slices} = data.tracks.find((track) => track.slices.includes(miss));
  timeline.fit(slices.findLast((slice) => slice.subject.category === "call" && holdsMiss(slice)) ?? slices.find(holdsMiss));
}

function drawAll() {
  timeline.draw();
  drawRoofline(byId("roofline"));
  drawMemory(byId("memory"), showMiss);
}
addEventListener("resize", drawAll);
matchMedia("(prefers-color-scheme: dark)").onchange = drawAll;
drawAll();
byId("typical").click();
