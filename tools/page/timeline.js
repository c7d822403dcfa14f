// The spans of each track over time, on a canvas that pans and zooms.

class Timeline {
  static rowHeight = 19;
  static axisHeight = 20;
  static titleHeight = 17;

  constructor(canvas) {
    this.canvas = canvas;
    this.from = data.start;
    this.length = Math.max(data.end - data.start, 1);
    this.query = "";
    this.height = Timeline.axisHeight;
    const hasCalls = (track) => Number(track.slices.some((slice) => slice.subject.category === "call"));
    this.tracks = data.tracks.filter((track) => track.slices.length).sort((a, b) => hasCalls(b) - hasCalls(a));
    for (const track of this.tracks) {
      track.top = this.height + Timeline.titleHeight;
      track.rows = largest(track.slices.map((slice) => slice.depth)) + 1;
      this.height = track.top + track.rows * Timeline.rowHeight + 4;
    }
    canvas.style.height = `${this.height}px`;
    this.listen();
  }

  get width() { return this.canvas.clientWidth; }
  x(time) { return ((time - this.from) / this.length) * this.width; }
  timeAt(x) { return this.from + (x / this.width) * this.length; }

  show(from, length) {
    const whole = Math.max(data.end - data.start, 100);
    this.length = Math.min(Math.max(length, 100), whole);
    this.from = Math.min(Math.max(from, data.start), data.start + whole - this.length);
    this.draw();
  }
  fit({start, duration}) { this.show(start - duration * 0.01, duration * 1.02); }
  zoom(x, factor) { this.show(this.timeAt(x) - (x / this.width) * this.length * factor, this.length * factor); }
  pan(pixels) { this.show(this.timeAt(pixels), this.length); }

  highlight(query) {
    this.query = query.toLowerCase();
    for (const subject of data.subjects) {
      const texts = [subject.name, ...subject.args.map(([, value]) => value)];
      subject.faded = !texts.some((text) => text.toLowerCase().includes(this.query));
    }
    this.draw();
  }

  sliceAt({offsetX, offsetY}) {
    const track = this.tracks.findLast((each) => each.top <= offsetY);
    if (!track) return undefined;
    const depth = Math.floor((offsetY - track.top) / Timeline.rowHeight);
    const distance = (slice) => Math.max(this.x(slice.start) - offsetX, offsetX - this.x(slice.start + slice.duration), 0);
    const near = track.slices.filter((slice) => slice.depth === depth && distance(slice) < 3);
    return near.find((slice) => slice.subject.kind === "miss") ?? near.sort((a, b) => distance(a) - distance(b))[0];
  }

  listen() {
    const canvas = this.canvas;
    explainOnHover(canvas, (event) => {
      if (event.buttons & 1) return this.pan(-event.movementX);
      const slice = this.sliceAt(event);
      return slice && describe(slice);
    });
    canvas.onpointerdown = (event) => canvas.setPointerCapture(event.pointerId);
    canvas.ondblclick = (event) => {
      const slice = this.sliceAt(event);
      if (slice?.duration) this.fit(slice);
    };
    canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) return this.pan(event.deltaX);
      this.zoom(event.offsetX, Math.exp(event.deltaY * (event.deltaMode ? 0.06 : 0.002)));
    }, {passive: false});
    canvas.onkeydown = ({key}) => {
      if (key === "w" || key === "s") this.zoom(this.width / 2, key === "w" ? 0.7 : 1 / 0.7);
      if (key === "a" || key === "d") this.pan((key === "a" ? -0.15 : 0.15) * this.width);
    };
  }

  draw() {
    this.canvas.width = this.width * devicePixelRatio;
    this.canvas.height = this.height * devicePixelRatio;
    const pen = this.canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    pen.textBaseline = "middle";
    const theme = (name) => getComputedStyle(this.canvas).getPropertyValue(name);

    ticks(0, this.length, this.width / 110).forEach((offset) => {
      const x = Math.round(this.x(this.from + offset));
      pen.fillStyle = theme("--line");
      pen.fillRect(x, 0, 1, this.height);
      pen.fillStyle = theme("--faint");
      pen.fillText(offset ? `+${formatTime(offset)}` : `${(this.from / 1e9).toFixed(6)} s`, x + 4, 8);
    });
    if (this.from < data.wholeFrom) {
      const note = `Short spans are left out before ${(data.wholeFrom / 1e9).toFixed(3)} s; Perfetto shows them all.`;
      pen.fillText(note, this.width - pen.measureText(note).width, Timeline.axisHeight + 8);
    }
    for (const track of this.tracks) {
      pen.fillStyle = theme("--ink");
      pen.fillText(track.name, 4, track.top - 8);
      this.drawSlices(pen, track);
    }
    this.drawArrows(pen, theme("--ink"));
  }

  drawSlices(pen, track) {
    const height = Timeline.rowHeight - 1;
    const paintedTo = new Array(track.rows).fill(-Infinity);
    const width = this.width;
    const scale = width / this.length;
    for (const {start, duration, depth, subject} of track.slices) {
      const left = Math.max((start - this.from) * scale, -2);
      const right = Math.min((start + duration - this.from) * scale, width);
      if (left > width) break;
      const isMiss = subject.kind === "miss";
      const standsOut = isMiss || (this.query && !subject.faded);
      // One slice per pixel is enough.
      if (right < 0 || (right < paintedTo[depth] && !standsOut)) continue;
      paintedTo[depth] = Math.max(right, left + 1);
      const top = track.top + depth * Timeline.rowHeight;
      pen.globalAlpha = subject.faded ? 0.2 : subject.category === "module" ? 0.6 : 1;
      pen.fillStyle = colours[subject.kind];
      pen.fillRect(left, top, isMiss ? 3 : Math.max(right - left - 0.5, 1), height);
      if (right - left > 28) {
        pen.save();
        pen.beginPath();
        pen.rect(left, top, right - left - 3, height);
        pen.clip();
        pen.globalAlpha = subject.faded ? 0.4 : 1;
        pen.fillStyle = "#14171c";
        pen.fillText(subject.name, Math.max(left, 0) + 3, top + height / 2 + 1);
        pen.restore();
      }
    }
    pen.globalAlpha = 1;
  }

  /** From each forward to its backward, unless there are too many to tell apart. */
  drawArrows(pen, colour) {
    const visible = data.arrows.filter(([, from, , to]) => to >= this.from && from <= this.from + this.length);
    if (visible.length > 40) return;
    pen.strokeStyle = pen.fillStyle = colour;
    for (const [fromTrack, from, toTrack, to] of visible) {
      const [x0, y0, x1, y1] = [this.x(from), data.tracks[fromTrack].top, this.x(to), data.tracks[toTrack].top];
      pen.stroke(new Path2D(`M${x0},${y0} C${x0},${y0 - 18} ${x1},${y1 - 18} ${x1},${y1}`));
      pen.fill(new Path2D(`M${x1},${y1 + 2} l-4,-7 h8 z`));
    }
  }
}

