// Chart renderers: `drawPlot` (SVG, with axes) and `drawMap` (canvas, with zoom and pan).
// Each stores its specification in `container.chart`. Text enters the page only as text nodes.
const FONT = "12px system-ui, sans-serif", LINE_HEIGHT = 16, LABEL_ANGLE = 50, HOVER_RADIUS = 16;
const HEAT_STOPS = [[0, [228, 231, 235]], [0.4, [107, 174, 214]], [1, [8, 48, 107]]];
const textContext = Object.assign(document.createElement("canvas").getContext("2d"), { font: FONT });

const measureText = (text) => textContext.measureText(text).width;
const measureLongest = (ticks) => Math.max(0, ...ticks.map(([, label]) => measureText(label)));
const formatNumber = (value, digits = 3) => String(Number(value.toPrecision(digits)));
const parseColour = (hex) => [1, 3, 5].map((start) => parseInt(hex.slice(start, start + 2), 16));

function truncateText(text, maxLength) {
  const characters = [...text];
  return characters.length > maxLength ? `${characters.slice(0, maxLength - 1).join("")}…` : text;
}

function appendHtml(parent, tag, properties) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function appendSvg(parent, tag, attributes, text = "") {
  const node = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

// Returns [red, green, blue] for a `fraction` from 0 to 1.
function interpolateHeat(fraction) {
  const [[start, from], [end, to]] = HEAT_STOPS.slice(fraction > HEAT_STOPS[1][0] ? 1 : 0);
  return from.map((channel, index) => Math.round(channel + ((to[index] - channel) * (fraction - start)) / (end - start)));
}
const HEAT_COLOURS = Array.from({ length: 256 }, (_, index) => interpolateHeat(index / 255));

// Returns the minimum and maximum of `key` over `series`, ignoring NaN. The interval is never empty.
function computeExtent(series, key) {
  let low = Infinity, high = -Infinity;
  for (const item of series) {
    for (const value of item[key] ?? []) {
      if (value < low) low = value;
      if (value > high) high = value;
    }
  }
  return low < high ? [low, high] : low === high ? [low - 1, high + 1] : [0, 1];
}

// Returns up to about `count` [value, label] pairs, at multiples of 1, 2 or 5 times a power of ten.
function computeTicks([low, high], count) {
  const minStep = (high - low) / Math.max(count, 2), power = 10 ** Math.floor(Math.log10(minStep));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= minStep * 0.999), first = Math.ceil(low / step);
  const values = Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
  return values.map((value) => [value, formatNumber(value, 10)]);
}

// Returns the `ticks` that remain when each label that would overlap the previous one is dropped.
function thinTicks(ticks, toPixel, getWidth) {
  let end = -Infinity;
  return ticks.filter(([value, label]) => {
    const fits = toPixel(value) - getWidth(label) / 2 >= end;
    if (fits) end = toPixel(value) + getWidth(label) / 2;
    return fits;
  });
}

// Returns the point of `series` nearest to `pointer` as { item, index }, or undefined if none is within HOVER_RADIUS.
function findNearestPoint(series, toPixelX, toPixelY, pointer) {
  let nearest, minDistance = HOVER_RADIUS ** 2;
  for (const item of series) {
    for (let index = 0; index < item.x.length; index++) {
      const distance = (toPixelX(item.x[index]) - pointer.x) ** 2 + (toPixelY(item.y[index]) - pointer.y) ** 2;
      if (distance <= minDistance) [nearest, minDistance] = [{ item, index }, distance];
    }
  }
  return nearest;
}

function getPointer(event, frame) {
  const { left, top } = frame.getBoundingClientRect();
  return { x: event.clientX - left, y: event.clientY - top };
}

// Shows the hover text of the point that `findPoint(pointer)` returns. A tap shows it on a touch screen.
function addTooltip(frame, findPoint) {
  const tooltip = appendHtml(frame, "div", { className: "tooltip", role: "tooltip", hidden: true });
  frame.onclick = frame.onpointermove = (event) => {
    const pointer = getPointer(event, frame), point = event.buttons ? undefined : findPoint(pointer);
    tooltip.hidden = !point;
    if (!point) return;
    tooltip.textContent = point.item.describePoint(point.index);
    tooltip.style.left = "0"; // so that the previous position does not wrap the text before it is measured
    tooltip.style.left = `${Math.max(0, Math.min(pointer.x + 10, frame.clientWidth - tooltip.offsetWidth - 1))}px`;
    tooltip.style.top = `${pointer.y - tooltip.offsetHeight - 8}px`;
  };
  frame.onpointerleave = () => (tooltip.hidden = true);
}

// Adds a button for each named series. A click toggles the series, and a double click isolates it or restores all.
function addLegend(container, series, render) {
  const legend = appendHtml(container, "div", { className: "legend" });
  const entries = series.filter((item) => item.name !== undefined && !item.skipLegend).map(({ name, colour }) => {
    const button = appendHtml(legend, "button", { title: name, ariaPressed: "true" });
    appendHtml(button, "i").style.background = colour;
    button.append(truncateText(name, 28));
    return { button, members: series.filter((item) => item.name === name) };
  });
  const setVisibility = (isVisible) => {
    for (const entry of entries) {
      entry.button.ariaPressed = isVisible(entry);
      for (const item of entry.members) item.isHidden = entry.button.ariaPressed === "false";
    }
    render();
  };
  const isShown = (entry) => !entry.members[0].isHidden;
  for (const target of entries) {
    target.button.onclick = () => setVisibility((entry) => isShown(entry) !== (entry === target));
    target.button.ondblclick = () => {
      const isIsolated = entries.every((entry) => isShown(entry) === (entry === target));
      setVisibility((entry) => isIsolated || entry === target);
    };
  }
}

function addColourBar(container, [low, high]) {
  const bar = appendHtml(container, "div", { className: "colour-bar" });
  bar.style.backgroundImage = `linear-gradient(to top, ${HEAT_STOPS.map(([stop, rgb]) => `rgb(${rgb}) ${100 * stop}%`)})`;
  const ticks = computeTicks([low, high], 6);
  bar.style.marginRight = `${measureLongest(ticks) + 6}px`;
  for (const [value, textContent] of ticks) {
    appendHtml(bar, "span", { textContent }).style.bottom = `${(100 * (value - low)) / (high - low)}%`;
  }
}

// Empties `container`, and returns a frame for the graphics. `render` is called whenever the frame's width changes.
function createFrame(container, chart, className, render) {
  container.resizeObserver?.disconnect();
  container.replaceChildren();
  const frame = appendHtml(container, "div", { className: "frame" });
  // Rendering may change the frame's height, which is an error inside the observer's callback.
  const resizeObserver = new ResizeObserver(() => frame.clientWidth !== frame.renderedWidth && requestAnimationFrame(render));
  resizeObserver.observe(frame);
  Object.assign(container, { chart, resizeObserver, className: `chart ${className}` });
  return frame;
}

// Draws `chart`: { description, height (of the data area), xAxis, yAxis, series, hasLegend }.
// An axis is { title, range, ticks: [value, label][], isOnTop, rotatesLabels, hasGrid }, all optional.
// A series is { type: "bars" | "line" | "dashes" | "dots", x, y, colour, name, describePoint(index) }.
// Dots may also have `radii`, and `heat` from 0 to 1 in place of `colour`.
function drawPlot(container, chart) {
  const frame = createFrame(container, chart, "plot", renderPlot);
  if (chart.hasLegend) addLegend(container, chart.series, renderPlot);
  renderPlot();

  function renderPlot() {
    const { xAxis, yAxis, height } = chart, width = (frame.renderedWidth = frame.clientWidth);
    const series = chart.series.filter((item) => !item.isHidden);
    const getRange = (axis, key) => {
      const [low, high] = computeExtent(series, key), padding = 0.06 * (high - low);
      return axis.range ?? [low - padding, high + padding];
    };
    const [xLow, xHigh] = getRange(xAxis, "x"), [yLow, yHigh] = getRange(yAxis, "y");
    const yTicks = yAxis.ticks ?? computeTicks([yLow, yHigh], height / 40);
    let left = measureLongest(yTicks) + 10 + (yAxis.title ? LINE_HEIGHT + 6 : 0), right = width - 14;
    const toPixelX = (x) => left + ((right - left) * (x - xLow)) / (xHigh - xLow);
    const xTicks = xAxis.ticks ?? computeTicks([xLow, xHigh], (right - left) / 45);
    let xLabels = thinTicks(xTicks, toPixelX, (label) => measureText(label) + 6), labelHeight = LINE_HEIGHT;
    const isRotated = xAxis.rotatesLabels && xLabels.length < xTicks.length;
    if (isRotated) {
      const radians = (LABEL_ANGLE * Math.PI) / 180, overhang = measureLongest(xTicks) * Math.cos(radians);
      labelHeight = measureLongest(xTicks) * Math.sin(radians) + 10;
      if (xAxis.isOnTop) right = Math.min(right, width - overhang);
      else left = Math.max(left, overhang);
      xLabels = thinTicks(xTicks, toPixelX, () => LINE_HEIGHT - 2);
    }
    const axisHeight = labelHeight + 8 + (xAxis.title ? LINE_HEIGHT + 6 : 0);
    const top = xAxis.isOnTop ? axisHeight : 8, bottom = top + height;
    const toPixelY = (y) => bottom - (height * (y - yLow)) / (yHigh - yLow);

    frame.replaceChildren();
    const svg = appendSvg(frame, "svg", { viewBox: `0 0 ${width} ${height + axisHeight + 8}`, role: "img", "aria-label": chart.description });
    const drawGridLine = (x1, y1, x2, y2) => appendSvg(svg, "line", { x1, y1, x2, y2, stroke: "#e6e9ed" });
    const drawText = (text, x, y, anchor, angle = 0) => appendSvg(svg, "text", {
      transform: `translate(${x} ${y}) rotate(${-angle})`, "text-anchor": anchor, "dominant-baseline": "central",
    }, text);
    for (const [value] of xTicks) drawGridLine(toPixelX(value), top, toPixelX(value), bottom);
    for (const [value, label] of xLabels) {
      const anchor = isRotated ? (xAxis.isOnTop ? "start" : "end") : "middle";
      drawText(label, toPixelX(value), xAxis.isOnTop ? top - 10 : bottom + 10, anchor, isRotated ? LABEL_ANGLE : 0);
    }
    for (const [value, label] of yTicks) {
      if (yAxis.hasGrid) drawGridLine(left, toPixelY(value), right, toPixelY(value));
      drawText(label, left - 6, toPixelY(value), "end");
    }
    if (xAxis.title) {
      const x = Math.min((left + right) / 2, width - 0.55 * measureText(xAxis.title));
      drawText(xAxis.title, x, xAxis.isOnTop ? 10 : bottom + axisHeight - 10, "middle").classList.add("title");
    }
    if (yAxis.title) drawText(yAxis.title, 9, (top + bottom) / 2, "middle", 90).classList.add("title");
    for (const item of series) drawSeries(svg, item, item.x.map(toPixelX), item.y.map(toPixelY), left);

    addTooltip(frame, (pointer) => {
      const hoverable = series.filter((item) => item.describePoint);
      // A bar responds along its whole row.
      return findNearestPoint(hoverable, series[0]?.type === "bars" ? () => pointer.x : toPixelX, toPixelY, pointer);
    });
  }
}

// Draws `item` at the pixel coordinates `xs` and `ys`. Bars start at `left`, and NaN breaks a line.
function drawSeries(svg, item, xs, ys, left) {
  let path = "";
  for (const [index, x] of xs.entries()) {
    const y = ys[index];
    if (Number.isNaN(x + y)) continue;
    if (item.type === "line") path += `${Number.isFinite(ys[index - 1]) ? "L" : "M"}${x} ${y}`;
    else if (item.type === "dashes") path += `M${x - 12} ${y}h24`;
    else if (item.type === "bars") appendSvg(svg, "rect", { x: left, y: y - 7.5, width: x - left, height: 15, fill: item.colour });
    else if (item.heat) appendSvg(svg, "circle", { cx: x, cy: y, r: item.radii[index], fill: `rgb(${interpolateHeat(item.heat[index])})` });
    else appendSvg(svg, "circle", { cx: x, cy: y, r: 3.5, fill: item.colour, opacity: 0.7 });
  }
  if (path) appendSvg(svg, "path", { d: path, fill: "none", stroke: item.colour, "stroke-width": 2, "stroke-linejoin": "round" });
}

// Returns the [x offset, y offset, opacity] of each pixel of an antialiased disc or cross of `radius` pixels.
function createMarker(radius, isCross) {
  const pixels = [], extent = Math.ceil(radius);
  for (let y = -extent; y <= extent; y++) {
    for (let x = -extent; x <= extent; x++) {
      const opacity = isCross ? Number(Math.abs(x) === Math.abs(y)) : Math.min(1, radius + 0.5 - Math.hypot(x, y));
      if (opacity > 0) pixels.push([x, y, opacity]);
    }
  }
  return pixels;
}

// Blends `marker` into `image` around pixel (`x`, `y`). For many points this is far faster than canvas paths.
function stampMarker({ data, width, height }, marker, x, y, rgb) {
  for (const pixel of marker) {
    const column = x + pixel[0], row = y + pixel[1], start = 4 * (row * width + column);
    if (!(column >= 0 && column < width && row >= 0 && row < height)) continue;
    for (let channel = 0; channel < 3; channel++) data[start + channel] += (rgb[channel] - data[start + channel]) * pixel[2];
  }
}

// Draws `chart`: { description, series }, with equal scales on both axes. `chart.view` is the visible region.
// A series is { x, y, describePoint(index) } with either { name, colour, isCross, label: { x, y, text } } or
// { values }, which are drawn in order on a colour scale.
function drawMap(container, chart) {
  const frame = createFrame(container, chart, "map", renderMap);
  const canvas = appendHtml(frame, "canvas", { role: "img", ariaLabel: chart.description });
  const selection = appendHtml(frame, "div", { className: "selection", hidden: true });
  const fullView = { x: computeExtent(chart.series, "x"), y: computeExtent(chart.series, "y") };
  let valueRange = computeExtent(chart.series, "values"), scale, dragStart;
  if (chart.series.some((item) => item.values)) {
    const { values } = chart.series[0];
    if (values[0] === values.at(-1)) valueRange = [values[0] ?? 0, (values[0] ?? 0) + 1];
    addColourBar(container, valueRange);
  } else addLegend(container, chart.series, renderMap);

  const getCentre = (axis) => (chart.view[axis][0] + chart.view[axis][1]) / 2;
  const getVisibleSeries = () => chart.series.filter((item) => !item.isHidden);
  let toPixelX, toPixelY, fromPixels;
  const setView = (view) => {
    chart.view = view;
    renderMap();
  };

  function renderMap() {
    const { clientWidth: width, clientHeight: height } = frame, { x, y } = chart.view, ratio = devicePixelRatio;
    if (!(frame.renderedWidth = width)) return;
    frame.querySelector(".tooltip").hidden = true;
    scale = 0.94 * Math.min(width / (x[1] - x[0]), height / (y[1] - y[0]));
    const centreX = getCentre("x"), centreY = getCentre("y");
    toPixelX = (value) => width / 2 + (value - centreX) * scale;
    toPixelY = (value) => height / 2 - (value - centreY) * scale;
    fromPixels = (...pointers) => ({
      x: pointers.map((pointer) => centreX + (pointer.x - width / 2) / scale).sort((a, b) => a - b),
      y: pointers.map((pointer) => centreY - (pointer.y - height / 2) / scale).sort((a, b) => a - b),
    });
    Object.assign(canvas, { width: Math.round(width * ratio), height: Math.round(height * ratio) });
    const context = canvas.getContext("2d"), image = context.createImageData(canvas.width, canvas.height);
    image.data.fill(255);
    const pointCount = chart.series.reduce((count, item) => count + item.x.length, 0);
    const radius = ratio * (pointCount > 20_000 ? 1 : pointCount > 3000 ? 2 : 2.5), [low, high] = valueRange;
    for (const item of getVisibleSeries()) {
      const marker = createMarker(radius, item.isCross), rgb = item.colour && parseColour(item.colour);
      for (let index = 0; index < item.x.length; index++) {
        const colour = rgb ?? HEAT_COLOURS[Math.round((255 * (item.values[index] - low)) / (high - low))];
        stampMarker(image, marker, Math.round(ratio * toPixelX(item.x[index])), Math.round(ratio * toPixelY(item.y[index])), colour);
      }
    }
    context.putImageData(image, 0, 0);
    context.scale(ratio, ratio);
    Object.assign(context, { font: FONT, textAlign: "center", textBaseline: "middle" });
    for (const { label } of getVisibleSeries().filter((item) => item.label)) {
      const labelX = toPixelX(label.x), labelY = toPixelY(label.y), labelWidth = measureText(label.text) + 6;
      context.fillStyle = "#ffffffbb";
      context.fillRect(labelX - labelWidth / 2, labelY - LINE_HEIGHT / 2, labelWidth, LINE_HEIGHT);
      context.fillStyle = "#1f2328";
      context.fillText(label.text, labelX, labelY + 1);
    }
  }

  const toolbar = appendHtml(container, "div", { className: "toolbar" });
  const modeButtons = ["Zoom", "Pan"].map((mode) => appendHtml(toolbar, "button", { textContent: mode, onclick: () => setMode(mode) }));
  appendHtml(toolbar, "button", { textContent: "Reset", onclick: () => setView(fullView) });
  function setMode(mode) {
    container.dataset.mode = mode;
    for (const button of modeButtons) button.ariaPressed = button.textContent === mode;
  }

  canvas.ondblclick = () => setView(fullView);
  canvas.onpointerdown = (event) => {
    if (event.button) return;
    dragStart = getPointer(event, frame);
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (!dragStart) return;
    const pointer = getPointer(event, frame), dx = pointer.x - dragStart.x, dy = pointer.y - dragStart.y;
    if (container.dataset.mode === "Pan" || event.shiftKey) {
      dragStart = pointer;
      selection.hidden = true;
      return setView({ x: chart.view.x.map((x) => x - dx / scale), y: chart.view.y.map((y) => y + dy / scale) });
    }
    selection.hidden = Math.hypot(dx, dy) < 8; // a shorter drag is a click
    const box = { left: dragStart.x + Math.min(dx, 0), top: dragStart.y + Math.min(dy, 0), width: Math.abs(dx), height: Math.abs(dy) };
    for (const [name, pixels] of Object.entries(box)) selection.style[name] = `${pixels}px`;
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => {
    if (!selection.hidden && event.type === "pointerup") setView(fromPixels(dragStart, getPointer(event, frame)));
    dragStart = undefined;
    selection.hidden = true;
  };
  addTooltip(frame, (pointer) => findNearestPoint(getVisibleSeries(), toPixelX, toPixelY, pointer));
  setMode(container.dataset.mode ?? "Zoom");
  setView(fullView);
}
