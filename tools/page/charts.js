// The roofline and the memory chart.

/** Empties `svg`, draws the grid for two axes, and returns functions from their values to pixels. */
function drawAxes(svg, across, up) {
  svg.replaceChildren();
  const [left, right, top, bottom] = [66, svg.clientWidth - 18, 10, svg.clientHeight - 34];
  const scale = ({low, high, log}, first, last) => {
    const f = log ? Math.log : Number;
    return (value) => first + ((f(value) - f(low)) / (f(high) - f(low))) * (last - first);
  };
  const [x, y] = [scale(across, left, right), scale(up, bottom, top)];
  for (const tick of across.ticks) {
    add(svg, "line", {class: "grid", x1: x(tick), x2: x(tick), y1: top, y2: bottom});
    add(svg, "text", {x: x(tick), y: bottom + 14, "text-anchor": "middle"}, across.format(tick));
  }
  for (const tick of up.ticks) {
    add(svg, "line", {class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick)});
    add(svg, "text", {x: left - 6, y: y(tick) + 4, "text-anchor": "end"}, up.format(tick));
  }
  add(svg, "text", {x: (left + right) / 2, y: bottom + 30, "text-anchor": "middle"}, across.title);
  add(svg, "text", {transform: `translate(14 ${(top + bottom) / 2}) rotate(-90)`, "text-anchor": "middle"}, up.title);
  return [x, y];
}

function drawNothing(svg, why) {
  svg.replaceChildren();
  add(svg, "text", {x: "50%", y: "50%", "text-anchor": "middle"}, why);
}

function logAxis(values, title) {
  const [first, last] = [Math.floor(Math.log10(smallest(values) / 1.3)), Math.ceil(Math.log10(largest(values) * 1.3))];
  const powers = Array.from({length: last - first + 1}, (_, i) => 10 ** (first + i));
  return {low: 10 ** first, high: 10 ** last, log: true, ticks: powers, format: rounded, title};
}

function drawRoofline(svg) {
  const total = data.kernels.reduce((sum, kernel) => sum + kernel.time, 0);
  const counted = data.kernels.filter((kernel) => kernel.flops && kernel.bytes && kernel.time);
  if (!counted.length) return drawNothing(svg, "No kernel in this trace does arithmetic.");
  // The least of them would only stretch the axes.
  const kernels = counted.filter((kernel) => kernel.time >= counted[0].time / 200);
  const speed = (kernel) => kernel.flops / kernel.time;
  const intensity = (kernel) => kernel.flops / kernel.bytes;
  const gflops = data.peakGflops || largest(kernels.map(speed));
  const gbps = data.peakGbps || largest(kernels.map((kernel) => kernel.bytes / kernel.time));

  const across = logAxis([...kernels.map(intensity), gflops / gbps], "operations per byte");
  const up = logAxis([...kernels.map(speed), gflops], "GFLOP/s");
  const [x, y] = drawAxes(svg, across, up);
  const foot = Math.max(across.low, up.low / gbps);
  add(svg, "path", {class: "roof", d: `M${x(foot)},${y(foot * gbps)} L${x(gflops / gbps)},${y(gflops)} H${x(across.high)}`});
  for (const kernel of kernels) {
    const [role, ops, module, shapes] = kernel.labels;
    const share = kernel.time / total;
    const dot = add(svg, "circle", {
      cx: x(intensity(kernel)), cy: y(speed(kernel)), r: 2.5 + 22 * Math.sqrt(share), fill: colours[kindOfRole(role)],
    });
    explainOnHover(dot, () => [
      ops, `${role}, ${module}, ${shapes}`, `${rounded(100 * share)}% of kernel time: ${kernel.runs} × ${formatTime(kernel.time / kernel.runs)}`,
      `${rounded(speed(kernel))} GFLOP/s, ${rounded(kernel.bytes / kernel.time)} GB/s`,
    ]);
  }
  const source = (given) => (given ? "given" : "best seen");
  byId("roofline-hint").textContent =
      `Roof: ${rounded(gflops)} GFLOP/s (${source(data.peakGflops)}), ${rounded(gbps)} GB/s (${source(data.peakGbps)}). Area is time.`;
  fillLegend("roofline-legend", [...new Set(kernels.map((kernel) => kindOfRole(kernel.labels[0])))].map((kind) => [kind, colours[kind]]));
}

function drawMemory(svg, showMiss) {
  if (!data.counters.length) return drawNothing(svg, "This trace has no memory counters.");
  const palette = ["#3d7fd0", "#e08a2e", "#3fa568", "#9a6fd0", "#8a93a3", "#c0607a"];
  const colourOf = (index) => palette[index % palette.length];
  const peak = Math.max(largest(data.counters.flatMap((counter) => counter.samples.map(([, value]) => value))), 1) * 1.1;
  const unit = byteUnit(peak);
  const end = Math.max(data.end, data.start + 1);
  const [x, y] = drawAxes(
      svg,
      {low: data.start, high: end, ticks: ticks(data.start, end, svg.clientWidth / 100), format: formatTime, title: "time"},
      {low: 0, high: peak, ticks: ticks(0, peak / unit[0], 6).map((tick) => tick * unit[0]),
       format: (bytes) => rounded(bytes / unit[0]), title: unit[1]});

  data.counters.forEach(({samples}, index) => {
    const steps = samples.map(([time, value], i) => {
      const at = x(Math.max(time, data.start));
      return time <= data.start || i === 0 ? `M${at},${y(value)}` : `H${at} V${y(value)}`;
    });
    // Dashes keep a line in sight where another has the same values.
    const dashes = index === 0 ? "none" : `${2 + 2 * index} 4`;
    add(svg, "path", {class: "series", stroke: colourOf(index), "stroke-dasharray": dashes, d: `${steps.join(" ")} H${x(end)}`});
  });
  const misses = new Map();
  for (const slice of allSlices.filter((each) => each.subject.kind === "miss")) {
    const mark = add(svg, "line", {class: "miss", stroke: colours.miss, x1: x(slice.start), x2: x(slice.start), y1: 0, y2: 9});
    mark.onclick = () => showMiss(slice);
    misses.set(mark, slice);
  }
  explainOnHover(svg, (event) => {
    if (misses.has(event.target)) return describe(misses.get(event.target));
    const at = event.clientX - svg.getBoundingClientRect().left;
    const valueOf = ({samples}) => samples.findLast(([time]) => x(time) <= at)?.[1] ?? 0;
    return ["Memory", ...data.counters.map((counter) => `${counter.name}: ${formatBytes(valueOf(counter))}`)];
  });
  fillLegend("memory-legend", data.counters.map((counter, index) => [counter.name, colourOf(index)]));
}

