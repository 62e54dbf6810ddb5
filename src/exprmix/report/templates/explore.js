// The report's widgets. `data` is written by `build_explorer_data`, and charts.js draws the charts.
const data = JSON.parse(document.getElementById("data").textContent);
const BAR_COLOUR = "#0072b2", NAN_CODE = 255, ROW_HEIGHT = 19;

const getElement = (id) => document.getElementById(id);
const decodeBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
const takeValues = (values, indices) => indices.map((index) => values[index]);

// Returns a function from a row's index to its values, for a table written by `quantize_rows`.
function decodeTable(table) {
  const codes = decodeBase64(table.codes), limits = new Float32Array(decodeBase64(table.limits).buffer);
  return (row) => {
    const low = limits[2 * row], step = (limits[2 * row + 1] - low) / (NAN_CODE - 1);
    const rowCodes = codes.subarray(row * table.width, (row + 1) * table.width);
    return Array.from(rowCodes, (code) => (code === NAN_CODE ? NaN : low + code * step));
  };
}

function computeMedian(values) {
  const sorted = Float64Array.from(values.filter(Number.isFinite)).sort();
  return sorted[sorted.length >> 1];
}

// Returns a y axis with a row for each of `labels`, from the top down.
const createRowAxis = (labels) => ({ ticks: [...labels.entries()], range: [labels.length - 0.5, -0.5] });

// Draws a bar for each of `names`, which are truncated to `maxLength` on the axis.
function drawBars(id, names, maxLength, values, title) {
  const describePoint = (index) => `${names[index]}: ${formatNumber(values[index])}`;
  drawPlot(getElement(id), {
    description: title,
    height: ROW_HEIGHT * names.length,
    xAxis: { title, isOnTop: true, range: [0, 1.05 * Math.max(0, ...values.filter(Number.isFinite)) || 1] },
    yAxis: createRowAxis(names.map((name) => truncateText(name, maxLength))),
    series: [{ type: "bars", x: values, y: [...values.keys()], colour: BAR_COLOUR, describePoint }],
  });
}

// `showGene(index)` draws a gene's chart and returns its caption.
function initGeneSearch(showGene, initialQuery) {
  const { symbols, ids, total } = data.genes, input = getElement("gene");
  const lowerNames = [symbols, ids].map((names) => names.map((name) => name.toLowerCase()));
  input.addEventListener("input", () => {
    const query = input.value.trim(), lowerQuery = query.toLowerCase();
    const gene = [symbols.indexOf(query), ...lowerNames.map((names) => names.indexOf(lowerQuery))].find((index) => index >= 0);
    const suggestions = symbols.filter((_, index) => lowerNames[0][index].startsWith(lowerQuery)).slice(0, 20);
    getElement("genes").replaceChildren(...suggestions.map((name) => new Option(name)));
    getElement("gene-chart").style.visibility = gene === undefined ? "hidden" : "visible";
    const noMatch = `No gene of that name is among the ${symbols.length.toLocaleString("en")} on this page, of ${total.toLocaleString("en")}.`;
    getElement("gene-text").textContent = gene !== undefined ? showGene(gene) : suggestions.length ? "Keep typing, or pick a name." : noMatch;
  });
  input.value = initialQuery;
  input.dispatchEvent(new Event("input"));
}

// Draws the cells in the selected layout. `colouring` is { levels, codes, colours } or { getValues() }.
function drawCells(id, colouring) {
  const layout = data.layouts[getElement("layout").selectedIndex], [x, y] = [0, 1].map(decodeTable(layout));
  const selectCells = (cells) => ({ x: takeValues(x, cells), y: takeValues(y, cells) });
  let series;
  if (colouring.levels) {
    const names = [...colouring.levels, "(missing)"], cellsByCode = Object.groupBy(x.keys(), (cell) => colouring.codes[cell]);
    series = names.flatMap((name, code) => {
      const cells = cellsByCode[code < colouring.levels.length ? code : -1];
      return cells ? { ...selectCells(cells), name, colour: colouring.colours[code] ?? "#bbbbbb", describePoint: () => name } : [];
    });
    // Five or more colours are hard to distinguish, so short names are also drawn on the cells.
    for (const item of series.filter(({ name }) => series.length >= 5 && name.length < 4)) {
      item.label = { x: computeMedian(item.x), y: computeMedian(item.y), text: item.name };
    }
  } else {
    const allValues = colouring.getValues();
    const cells = [...x.keys()].filter((cell) => !Number.isNaN(allValues[cell])).sort((a, b) => allValues[a] - allValues[b]);
    const values = takeValues(allValues, cells);
    series = [{ ...selectCells(cells), values, describePoint: (index) => formatNumber(values[index]) }];
  }
  if (layout.offTissue) {
    const [x, y] = [0, 1].map(decodeTable(layout.offTissue));
    series.push({ x, y, name: "(off the tissue)", colour: "#cccccc", isCross: true, describePoint: () => "off the tissue" });
  }
  drawMap(getElement(id), { description: `Map of the cells: ${layout.name}`, series });
}

function drawDotPlot(state) {
  const [shareRows, levelRows] = [data.markers.shares, data.markers.levels].map((table) => state.markers.map(decodeTable(table)));
  const symbols = takeValues(data.markers.symbols, state.markers), shares = shareRows.flat(), levels = levelRows.flat();
  const x = shareRows.flatMap((row, gene) => row.map(() => gene)), y = shareRows.flatMap((row) => [...row.keys()]);
  const describePoint = (index) => `${symbols[x[index]]} in ${data.groups[y[index]]}: ` +
    `${Math.round(100 * shares[index])}% of the cells; ${formatNumber(levels[index])} in 10,000 counts`;
  const heat = levelRows.flatMap((row) => row.map((level) => level / Math.max(...row.filter(Number.isFinite)) || 0));
  const ticks = symbols.map((symbol, gene) => [gene, truncateText(symbol, 14)]);
  drawPlot(getElement("dots"), {
    description: "Dot plot of the state's genes",
    height: ROW_HEIGHT * data.groups.length,
    xAxis: { ticks, range: [-0.6, symbols.length - 0.4], isOnTop: true, rotatesLabels: true },
    yAxis: { ...createRowAxis(data.groups.map((name) => truncateText(name, 18))), title: data.grouping },
    series: [{ type: "dots", x, y, shares, heat, radii: shares.map((share) => 8 * Math.sqrt(share) || 0), describePoint }],
  });
}

function initStateExplorer() {
  const [getWeights, getMeanWeights, getLevels] = [data.weights, data.occurrence, data.genes.levels].map(decodeTable);
  const formatState = (state) => state.name + (state.title ? `: ${state.title}` : "");
  const colourSelect = getElement("colour"), stateSelect = getElement("state"), layoutSelect = getElement("layout");
  const colourings = [], geneOption = new Option();
  const appendGroup = (select, label) => appendHtml(select, "optgroup", { label });
  const addColouring = (group, option, colouring) => {
    option.value = colourings.push(colouring) - 1;
    group.append(option);
  };
  const showMap = () => drawCells("map", colourings[colourSelect.value]);

  function showState() {
    const state = data.states[stateSelect.selectedIndex], symbols = takeValues(data.markers.symbols, state.markers);
    const kind = state.kind && `A ${state.kind} state${state.family === state.name ? "" : `, in family ${state.family}`}. `;
    getElement("state-text").textContent = `${kind}Its genes: ${symbols.join(", ")}.`;
    drawDotPlot(state);
    drawBars("occurrence", data.groups, 18, getMeanWeights(state.index), `Mean weight, by ${data.grouping.toLowerCase()}`);
    drawCells("state-map", { getValues: () => getWeights(state.index) });
  }

  function showGene(gene) {
    const levels = getLevels(gene), topState = data.states.reduce((a, b) => (levels[b.index] > levels[a.index] ? b : a));
    geneOption.text = data.genes.symbols[gene];
    colourings[geneOption.value].getValues = () => levels.reduce(
      (sums, level, state) => getWeights(state).map((weight, cell) => weight * level + (sums[cell] ?? 0)), []);
    if (geneOption.selected) showMap();
    const values = data.states.map((state) => levels[state.index]);
    drawBars("gene-chart", data.states.map(formatState), innerWidth < 640 ? 20 : 40, values, "Counts in 10,000");
    return `${geneOption.text} is highest in state ${formatState(topState)}. The map can now be coloured by it.`;
  }

  const [annotationGroup, stateGroup] = ["Annotation", "State"].map((label) => appendGroup(colourSelect, label));
  for (const column of data.columns) {
    addColouring(annotationGroup, new Option(column.name), column.levels ? column : { getValues: () => decodeTable(column.values)(0) });
  }
  let familyGroup;
  for (const state of data.states) {
    addColouring(stateGroup, new Option(formatState(state)), { getValues: () => getWeights(state.index) });
    const label = state.kind === "type" ? `Family ${state.family}` : "Other states";
    if (familyGroup?.label !== label) familyGroup = appendGroup(stateSelect, label);
    familyGroup.append(new Option(formatState(state)));
  }
  addColouring(appendGroup(colourSelect, "The gene last looked up, as the states predict it"), geneOption, {});
  layoutSelect.append(...data.layouts.map((layout) => new Option(layout.name)));
  layoutSelect.parentElement.hidden = data.layouts.length < 2;

  initGeneSearch(showGene, data.markers.symbols[data.states[0].markers[0]]);
  for (const select of [colourSelect, layoutSelect]) select.addEventListener("change", showMap);
  for (const select of [stateSelect, layoutSelect]) select.addEventListener("change", showState);
  showMap();
  showState();
}

function initPatternExplorer() {
  const { points, samplePoints, genes } = data, [getLevels, getLogQvalues] = [genes.levels, genes.logQvalues].map(decodeTable);
  const times = points.map((point) => point.time), hasStages = points.some((point) => point.stage);
  const labels = new Map(points.map(({ time, stage }) => [time, stage ? truncateText(stage, 18) : formatNumber(time, 4)]));
  const ticks = [...labels].sort(([a], [b]) => a - b);
  const range = data.isOrdered ? undefined : [ticks[0][0] - 0.5, ticks.at(-1)[0] + 0.5];

  function showGene(gene) {
    const levels = getLevels(gene), sampleLevels = levels.slice(points.length);
    const series = data.conditions.flatMap(([name, colour]) => {
      const course = [...points.keys()].filter((point) => points[point].condition === name);
      const samples = [...samplePoints.keys()].filter((sample) => course.includes(samplePoints[sample]));
      const x = takeValues(times, takeValues(samplePoints, samples)), y = takeValues(sampleLevels, samples);
      return [
        { type: data.isOrdered ? "line" : "dashes", name, colour, x: takeValues(times, course), y: takeValues(levels, course) },
        { type: "dots", name, colour, x, y, skipLegend: true, describePoint: (index) => data.samples[samples[index]] },
      ];
    });
    drawPlot(getElement("gene-chart"), {
      description: `Expression of ${genes.symbols[gene]}`,
      height: 290,
      xAxis: { title: data.timeLabel, ticks, range, rotatesLabels: hasStages },
      yAxis: { title: "Expression (log)", hasGrid: true },
      series,
      hasLegend: data.conditions.length > 1,
    });
    const testNames = [`change ${data.axisDescription}`, "a difference between conditions"];
    const tests = getLogQvalues(gene).map((logQvalue, test) => (Number.isNaN(logQvalue) ? "" :
      ` The q-value for ${testNames[test]} is ${logQvalue > 29.9 ? "under 1e-30" : (10 ** -logQvalue).toPrecision(2)}.`));
    const status = genes.cluster[gene] ? `is in cluster ${genes.cluster[gene]}` : `is in no cluster: ${data.statuses[genes.status[gene]]}`;
    return `${genes.symbols[gene]} ${status}.${tests.join("")}`;
  }

  initGeneSearch(showGene, genes.symbols[Math.max(genes.cluster.findIndex(Boolean), 0)]);
}

({ states: initStateExplorer, patterns: initPatternExplorer })[data.kind]();
