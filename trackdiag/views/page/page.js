// Builds the page from the embedded JSON. Text from a run is only ever set as text, never as markup.
(() => {
  const content = JSON.parse(document.getElementById("content").textContent);
  const main = document.querySelector("main");
  const drawing = [];

  function add(parent, tag, text, className) {
    const element = parent.appendChild(document.createElement(tag));
    if (text !== undefined) element.textContent = text;
    if (className) element.className = className;
    return element;
  }

  function shown(value) {
    if (value === null || value === undefined) return "";
    if (value.nonfinite) return value.nonfinite === "nan" ? "NaN" : value.nonfinite;
    if (typeof value !== "number" || Number.isInteger(value)) return String(value);
    const size = Math.abs(value);
    return size < 1e-3 || size >= 1e5 ? value.toExponential(2) : value.toPrecision(4);
  }

  const anchor = (key) => "chart-" + encodeURIComponent(key);
  const draw = (box, spec) => vegaEmbed(box.firstChild, { ...spec, $schema: undefined }, { actions: false, renderer: "svg" });

  // A chart's box holds the drawing, and under it the sentence that explains it.
  function addChart(row, { key, doc }) {
    const box = Object.assign(add(row, "div", undefined, "chart"), { id: anchor(key) });
    add(box, "div");
    if (doc) add(box, "p", doc, "doc");
    return box;
  }

  function showCharts(parent, charts) {
    const row = add(parent, "div", undefined, "charts");
    for (const chart of charts) drawing.push(draw(addChart(row, chart), chart.spec));
  }

  function showTable(parent, rows) {
    const columns = Object.keys(rows[0]);
    const search = Object.assign(add(parent, "input"), { type: "search", placeholder: "Search", ariaLabel: "Search" });
    const table = add(add(parent, "div", undefined, "scroll"), "table");
    const head = add(add(table, "thead"), "tr");
    const body = add(table, "tbody");
    const numeric = columns.map((column) => rows.every((row) => typeof row[column] !== "string"));
    const lines = rows.map((row) => {
      const line = add(body, "tr");
      columns.forEach((column, i) => {
        add(line, "td", shown(row[column]), (numeric[i] ? "number" : "") + (row[column]?.nonfinite ? " nonfinite" : ""));
      });
      return { row, line, text: columns.map((column) => shown(row[column])).join("\n").toLowerCase() };
    });
    search.oninput = () => lines.forEach(({ line, text }) => (line.hidden = !text.includes(search.value.toLowerCase())));
    columns.forEach((column, i) => {
      const cell = Object.assign(add(head, "th", column, numeric[i] ? "number" : ""), { tabIndex: 0 });
      cell.onkeydown = (event) => event.key === "Enter" && cell.click();
      cell.onclick = () => {
        const sign = cell.getAttribute("aria-sort") === "ascending" ? -1 : 1;
        for (const other of head.children) other.removeAttribute("aria-sort");
        cell.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
        const key = ({ row }) => (row[column]?.nonfinite ? Number.MAX_VALUE : row[column]);
        const compare = (a, b) => (numeric[i] ? a - b : String(a).localeCompare(String(b), "en", { numeric: true }));
        // What was not measured goes last either way.
        lines.sort((a, b) => (key(a) === null) - (key(b) === null) || sign * compare(key(a), key(b)));
        lines.forEach(({ line }) => body.appendChild(line));
      };
    });
  }

  function unpacked(text) {
    const packed = new Blob([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))]);
    return new Response(packed.stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
  }

  // The layout of the arrays is that of picker.py, and the rows are those of plots/distributions.py.
  async function showPicker(parent, picker) {
    const select = Object.assign(add(parent, "select"), { ariaLabel: "Tensor" });
    for (const name of picker.tensors) add(select, "option", name);
    const row = add(parent, "div", undefined, "charts");
    const elements = picker.charts.map((chart) => addChart(row, chart));
    select.selectedIndex = picker.first;
    const buffers = await Promise.all(picker.arrays.map(unpacked));
    const [numbers, density, levels, octaves] = [Float32Array, Uint8Array, Float32Array, Uint8Array].map((Kind, i) => new Kind(buffers[i]));
    select.onchange = () => {
      const rows = { distribution: [], magnitudes: [], band: [] };
      const gaps = picker.percentiles.map(() => 0);
      picker.steps.forEach((step, column) => {
        const cell = select.selectedIndex * picker.steps.length + column;
        const part = (array, size) => array.subarray(size * cell, size * (cell + 1));
        const [first, width, mean, std, nonfinite] = part(numbers, 5);
        if (nonfinite > 0) for (const own of Object.values(rows)) own.push({ step, x: step, state: "NaN or inf" });
        if (Number.isFinite(std)) rows.band.push({ x: step, state: "finite", mean, low: mean - std, high: mean + std });
        part(density, picker.bins).forEach((count, bin) => {
          const low = first + bin * width;
          if (count) rows.distribution.push({ step, state: "finite", low, high: low + width, density: count / 255 });
        });
        const [top, ...percentiles] = part(levels, 1 + picker.percentiles.length);
        part(octaves, picker.octaves).forEach((count, octave) => {
          const low = 2 ** (top - octave);
          if (count) rows.magnitudes.push({ step, state: "finite", low, high: 2 * low, density: count / 255 });
        });
        percentiles.forEach((level, i) => {
          if (!Number.isFinite(level)) gaps[i] += 1;
          else rows.magnitudes.push({ step, state: "percentile", series: picker.percentiles[i], line: gaps[i], value: 2 ** level });
        });
      });
      if (!rows.magnitudes.some(({ state }) => state === "finite")) rows.magnitudes = [];
      return Promise.all(picker.charts.map(({ key, spec }, i) => {
        const text = `${spec.title.text} of ${picker.tensors[select.selectedIndex]}`;
        elements[i].hidden = !rows[key].length;
        return elements[i].hidden || draw(elements[i], { ...spec, title: { ...spec.title, text }, datasets: { wandb: rows[key] } });
      }));
    };
    await select.onchange();
  }

  function showFinding(finding) {
    const box = add(main, "div", undefined, "finding " + finding.severity);
    add(box, "strong", `${finding.severity}: ${finding.rule} in ${finding.where || "the model"}, step ${finding.step}`);
    add(box, "p", (finding.source ? finding.source + ": " : "") + finding.message);
    if (finding.advice) add(box, "p", "Try: " + finding.advice);
    if (finding.overrides.length) add(box, "p", "Overrides: " + finding.overrides.map((own) => own.join(" ")).join(", or "));
    const numbers = Object.entries(finding.evidence).map(([name, value]) => `${name} ${shown(value)}`);
    const evidence = add(box, "p", numbers.join(" · "), "evidence");
    for (const key of finding.charts) add(evidence, "a", "See the chart of " + key).href = "#" + anchor(key);
    if (finding.missing.length) add(box, "p", `This run has no chart of ${finding.missing.join(" or ")}.`, "evidence");
  }

  document.title = content.title + " · trackdiag";
  add(main, "h1", content.title);
  add(main, "p", content.headline, "headline");
  content.findings.forEach(showFinding);
  const facts = add(main, "dl");
  for (const [label, value] of content.facts) add(facts, "dt", label), add(facts, "dd", shown(value));
  const nav = add(main, "nav");
  content.sections.forEach((section, i) => {
    const element = Object.assign(add(main, "section"), { id: "section-" + i });
    add(nav, "a", section.title).href = "#" + element.id;
    add(element, "h2", section.title);
    for (const paragraph of section.paragraphs ?? []) add(element, "p", paragraph, "prose");
    if (section.charts) showCharts(element, section.charts);
    if (section.picker) drawing.push(showPicker(element, section.picker));
    if (section.table) showTable(element, section.table);
  });
  Promise.all(drawing).then(() => (document.body.dataset.drawn = "true"));
})();
