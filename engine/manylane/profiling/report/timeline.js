// Draws the slices of runs on their workers, with an overview of the whole log beneath.
// Names reach the page through textContent and fillText only.
"use strict";

const GUTTER = 110, AXIS = 22, OPENING_SLICES = 160;

function duration(us) {
  const [scale, unit] = us >= 1e6 ? [1e6, "s"] : us >= 1e3 ? [1e3, "ms"] : [1, "µs"];
  return `${+(us / scale).toPrecision(3)} ${unit}`;
}

function themeColor(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(name);
}

class Chart {
  constructor(id, data, laneHeight, footer, range) {
    Object.assign(this, { canvas: document.getElementById(id), data, laneHeight, range });
    this.bottom = laneHeight * data.lanes.length;
    this.canvas.style.height = `${this.bottom + footer}px`;
  }

  x(time) {
    const [from, to] = this.range;
    return GUTTER + (time - from) / (to - from) * (this.canvas.clientWidth - GUTTER);
  }

  time(x) {
    const [from, to] = this.range, width = this.canvas.clientWidth - GUTTER;
    return from + Math.min(Math.max(x - GUTTER, 0), width) / width * (to - from);
  }

  draw(labels, highlight) {
    const { canvas, laneHeight } = this, gap = laneHeight > 10 ? 4 : 1;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "12px Inter, system-ui, sans-serif";
    pen.textBaseline = "middle";
    const bar = (from, to, top, height, color) => {
      const left = Math.max(this.x(from), GUTTER), width = this.x(to) - left;
      pen.fillStyle = color;
      // A hairline between neighbours tells one long slice from many short ones.
      pen.fillRect(left, top, width > 3 ? width - 0.7 : Math.max(width, 0.5), height);
    };
    const track = themeColor("--page");
    this.data.lanes.forEach((_, lane) => bar(...this.range, lane * laneHeight, laneHeight - gap, track));
    for (const { lane, start, time, color } of this.data.slices) {
      if (start + time < this.range[0] || start > this.range[1]) continue;
      bar(start, start + time, lane * laneHeight, laneHeight - gap, color);
    }
    pen.fillStyle = themeColor("--soft");
    labels.forEach((label, row) => pen.fillText(label, 0, (row + 0.5) * this.bottom / labels.length - 1, GUTTER - 6));
    if (highlight) {
      const [left, right] = highlight.map(time => this.x(time));
      pen.fillStyle = themeColor("--card");
      pen.globalAlpha = 0.6;
      pen.fillRect(GUTTER, 0, left - GUTTER, this.bottom);
      pen.fillRect(right, 0, canvas.clientWidth, this.bottom);
      pen.globalAlpha = 1;
      pen.strokeStyle = themeColor("--ink");
      pen.strokeRect(left, 0.5, Math.max(right - left - 0.5, 1), this.bottom - 1);
    }
    return pen;
  }

  drawAxis(pen) {
    const [from, to] = this.range, rough = (to - from) / (this.canvas.clientWidth / 120);
    const decade = 10 ** Math.floor(Math.log10(rough));
    const step = decade * [1, 2, 5, 10].find(factor => factor * decade >= rough);
    const [scale, unit] = step >= 1e5 ? [1e6, "s"] : [1e3, "ms"];
    pen.fillStyle = themeColor("--soft");
    for (let tick = Math.ceil(from / step) * step; tick < to - step / 2; tick += step) {
      pen.fillRect(this.x(tick), this.bottom - 3, 1, 14);
      pen.fillText(`${+(tick / scale).toFixed(3)} ${unit}`, this.x(tick) + 4, this.bottom + 7);
    }
  }

  sliceAt(x, y) {
    const lane = Math.floor(y / this.laneHeight), [from, to] = [this.time(x - 1), this.time(x + 1)];
    return x >= GUTTER && this.data.slices.findLast(
      slice => slice.lane === lane && slice.start <= to && slice.start + slice.time >= from);
  }
}

function showTip(slice, event) {
  const tip = document.getElementById("tip");
  tip.hidden = !slice;
  if (!slice) return;
  const parts = ["queued", "planning", "running", "paused"].map((name, i) => `${name} ${duration(slice.parts[i])}`);
  tip.textContent = `${slice.title}\n${parts.join(" · ")}\nthis slice ${duration(slice.time)} · run ${slice.run}`;
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${event.clientY + 16}px`;
}

function start(data) {
  const { slices } = data, end = slices.reduce((last, slice) => Math.max(last, slice.start + slice.time), 1);
  // Open on few enough slices to tell them apart.
  const middle = slices.length >> 1, half = OPENING_SLICES / 2;
  const opening = middle > half ? [slices[middle - half].start, slices[middle + half].start + 10] : [0, end];
  const few = data.lanes.length <= 8;
  const lanes = new Chart("lanes", data, few ? 36 : 16, AXIS, opening);
  const overview = new Chart("overview", data, few ? 9 : 2, 0, [0, end]);
  const redraw = (chart, selection) => {
    lanes.drawAxis(lanes.draw(data.lanes, chart === lanes && selection));
    overview.draw(["whole log"], selection || lanes.range);
  };
  for (const chart of [lanes, overview]) {
    let anchor = null;
    const selection = event => [anchor, event.offsetX].sort((a, b) => a - b).map(x => chart.time(x));
    chart.canvas.onpointerdown = event => {
      anchor = event.offsetX;
      chart.canvas.setPointerCapture(event.pointerId);
    };
    chart.canvas.onpointermove = event => {
      showTip(anchor === null && chart.sliceAt(event.offsetX, event.offsetY), event);
      if (anchor !== null) redraw(chart, selection(event));
    };
    chart.canvas.onpointerup = event => {
      const [from, to] = selection(event);
      if (anchor !== null && Math.abs(event.offsetX - anchor) > 3 && to - from >= 10) lanes.range = [from, to];
      anchor = null;
      redraw();
    };
    chart.canvas.onpointerleave = () => showTip(null);
    chart.canvas.ondblclick = () => { lanes.range = [0, end]; redraw(); };
  }
  addEventListener("resize", () => redraw());
  matchMedia("(prefers-color-scheme: dark)").onchange = () => redraw();
  document.getElementById("origin").textContent = `From ${new Date(data.origin_us / 1e3).toUTCString()}.`;
  redraw();
}

const embedded = document.getElementById("timeline");
if (embedded) start(JSON.parse(embedded.textContent));
