// A table that can be searched and sorted. It shows a page of rows at a time, since a layer table may have thousands.

const PAGE_ROWS = 50;

class Table {
  // `cell(element, row, column)` may fill a cell itself, and then returns it. `isChosen(row)` marks a row.
  constructor(parent, name, { cell = () => null, isChosen = () => false } = {}) {
    Object.assign(this, { cell, isChosen, start: 0, rows: [] });
    this.element = Object.assign(add(parent, "div", undefined, "table"), { role: "group", ariaLabel: name });
    this.search = Object.assign(add(this.element, "input"), {
      type: "search",
      placeholder: "Search",
      ariaLabel: "Search " + name,
    });
    this.search.oninput = () => ((this.start = 0), this.fill());
    this.scroll = Object.assign(add(this.element, "div", undefined, "scroll"), { tabIndex: 0 });
    const table = add(this.scroll, "table");
    [this.head, this.body] = [add(add(table, "thead"), "tr"), add(table, "tbody")];
    const foot = add(this.element, "p", undefined, "quiet");
    this.count = Object.assign(add(foot, "span"), { role: "status" });
    this.turners = [
      ["Previous", -1],
      ["Next", 1],
    ].map(([text, by]) => button(foot, text, () => ((this.start += by * PAGE_ROWS), this.fill())));
  }

  show(rows) {
    const isNew = changed(this, "look", rows);
    const isNewlyChosen = changed(this, "chosen", rows.map(this.isChosen));
    if (!isNew && !isNewlyChosen) return;
    this.rows = rows;
    const columns = Object.keys(rows[0] ?? {}).filter((column) => !column.startsWith("_"));
    this.numeric = columns.map((column) => rows.every((row) => typeof row[column] !== "string"));
    if (columns.join() !== this.columns?.join()) this.setColumns(columns);
    this.search.hidden = rows.length < 2;
    this.fill(isNewlyChosen);
  }

  setColumns(columns) {
    [this.columns, this.order] = [columns, undefined];
    this.head.replaceChildren();
    columns.forEach((column, i) => {
      const cell = add(this.head, "th", undefined, this.numeric[i] ? "number" : "");
      button(cell, column, () => {
        this.order = [column, cell.ariaSort === "ascending" ? -1 : 1, this.numeric[i]];
        for (const other of this.head.children) other.ariaSort = null;
        [cell.ariaSort, this.start] = [this.order[1] > 0 ? "ascending" : "descending", 0];
        this.fill();
      });
    });
  }

  found() {
    const search = this.search.value.trim();
    const text = (row) =>
      this.columns
        .map(
          (column) =>
            `${shown(row[column])} ${typeof row[column] === "number" && Number.isInteger(row[column]) ? row[column] : ""}`,
        )
        .join("\n");
    const rows = this.rows.filter((row) => !search || matches(text(row), search));
    if (!this.order) return rows;
    const [column, sign, isNumeric] = this.order;
    const key = (row) => (row[column]?.nonfinite ? Number.MAX_VALUE : row[column]);
    const compare = (a, b) => (isNumeric ? a - b : String(a).localeCompare(String(b), "en", { numeric: true }));
    return rows.sort((a, b) => (key(a) === null) - (key(b) === null) || sign * compare(key(a), key(b))); // the unmeasured go last
  }

  fill(goesToTheChosen = false) {
    const rows = this.found();
    const first = goesToTheChosen ? rows.findIndex(this.isChosen) : -1;
    if (first >= 0 || this.start >= rows.length) this.start = Math.max(0, first - (first % PAGE_ROWS));
    const focused = [...this.body.querySelectorAll("a, button")].indexOf(document.activeElement);
    this.body.replaceChildren();
    for (const row of rows.slice(this.start, this.start + PAGE_ROWS)) {
      const line = add(this.body, "tr", undefined, this.isChosen(row) ? "chosen-row" : "");
      this.columns.forEach((column, i) => {
        const cell = add(
          line,
          "td",
          undefined,
          (this.numeric[i] ? "number" : "") + (row[column]?.nonfinite ? " nonfinite" : ""),
        );
        if (!this.cell(cell, row, column)) cell.textContent = shown(row[column]);
      });
    }
    this.body.querySelectorAll("a, button")[focused]?.focus({ preventScroll: true });
    const end = Math.min(rows.length, this.start + PAGE_ROWS);
    const isPaged = rows.length > PAGE_ROWS;
    const none = this.rows.length && !rows.length ? `Nothing matches "${this.search.value.trim()}".` : "";
    this.count.textContent = isPaged ? `Rows ${shown(this.start + 1)} to ${shown(end)} of ${shown(rows.length)}` : none;
    this.turners.forEach((own, i) =>
      Object.assign(own, { hidden: !isPaged, disabled: i ? end === rows.length : !this.start }),
    );
    if (first >= 0 && focused < 0) this.scroll.scrollTop = this.body.children[first - this.start].offsetTop - 60;
  }
}
