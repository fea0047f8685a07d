// Tables that sort, show a few rows at first, and lead from each row to the timeline.
//
// A column has a `name`, a `value` for each row to sort by, the `text` of a row's cell, and a `style`, which is the
// cells' class. One that `isOptional` is left out if no row has a value.

const FIRST_ROWS = 10;
const MORE_ROWS = 100;

function textColumn(name, key, style = "long") {
  const text = (row) => [row[key]].flat().join(", ");
  return { name, value: text, text, style };
}

/** A cell is empty where the value is zero or missing. */
function numberColumn(name, key, format) {
  const value = (row) => row[key] ?? 0;
  return { name, value, text: (row) => (value(row) ? format(value(row), row) : ""), style: "number" };
}

const timeColumn = (name, key) => numberColumn(name, key, formatSeconds);
const optional = (column) => ({ ...column, isOptional: true });

/** Whether a click is the end of a drag that selected some of its element's text. */
function endsSelection(event) {
  const selection = getSelection();
  return event.detail > 0 && !selection.isCollapsed && selection.containsNode(event.currentTarget, true);
}

class Table {
  /** It starts sorted by the column `main`, whose cells have bars; without one, in the rows' own order. */
  constructor({ rows, columns, main, matchesOf, classOf = () => "", firstRows = FIRST_ROWS }) {
    Object.assign(this, { main, matchesOf, classOf, firstRows });
    this.rows = [...rows];
    this.columns = columns.filter((column) => !column.isOptional || rows.some(column.value));
    this.largest = main ? rows.reduce((most, row) => Math.max(most, main.value(row)), 0) : 0;
    this.shown = firstRows;
    // The headings and the foot are made once, so that their buttons keep the focus.
    this.headings = new Map(this.columns.map((column) => [column, this.heading(column)]));
    this.body = element("tbody", {});
    this.more = element("button", { onclick: () => this.showMore() });
    const head = element("thead", {}, element("tr", {}, ...this.headings.values()));
    const foot = element("tr", {}, element("td", { colSpan: this.columns.length }, this.more));
    this.parts = [head, this.body, element("tfoot", { hidden: rows.length <= firstRows }, foot)];
    if (main) this.sortBy(main);
    else this.fill();
  }

  heading(column) {
    const button = element("button", { onclick: () => this.sortBy(column) }, column.name);
    return element("th", { className: column.style, scope: "col" }, button);
  }

  sortBy(column) {
    this.isDescending = column === this.sorted ? !this.isDescending : column.style === "number";
    this.sorted = column;
    const collator = new Intl.Collator("en", { numeric: true });
    const compare = column.style === "number" ? (a, b) => a - b : collator.compare;
    const sign = this.isDescending ? -1 : 1;
    const keyed = this.rows.map((row) => ({ row, key: column.value(row) }));
    this.rows = keyed.sort((a, b) => sign * compare(a.key, b.key)).map(({ row }) => row);
    for (const heading of this.headings.values()) heading.removeAttribute("aria-sort");
    this.headings.get(column).setAttribute("aria-sort", this.isDescending ? "descending" : "ascending");
    this.fill();
  }

  showMore() {
    const hasMore = this.shown < this.rows.length;
    this.shown = hasMore ? this.shown + MORE_ROWS : this.firstRows;
    this.fill();
    if (!hasMore) this.more.scrollIntoView({ block: "nearest" });
  }

  fill() {
    const left = this.rows.length - this.shown;
    this.body.replaceChildren(...this.rows.slice(0, this.shown).map((row) => this.line(row)));
    this.more.textContent = left > 0 ? `Show more (${formatCount(left)} left)` : "Show fewer";
  }

  line(row) {
    const [first, ...others] = this.columns;
    const button = element("button", { className: "link" }, first.text(row) || "(none)");
    const cells = [element("td", { className: first.style }, button), ...others.map((each) => this.cell(row, each))];
    const onclick = (event) => {
      if (!endsSelection(event)) reveal(this.matchesOf(row), button);
    };
    return element("tr", { className: this.classOf(row), onclick }, ...cells);
  }

  cell(row, column) {
    const cell = element("td", { className: column.style }, column.text(row));
    if (column === this.main) {
      cell.classList.add("meter");
      cell.style.setProperty("--part", formatShare(column.value(row) / (this.largest || 1)));
    }
    return cell;
  }
}

/** A table without rows is hidden, with its heading. */
function showTable(id, table) {
  byId(id).closest(".panel").parentElement.hidden = !table.rows.length;
  byId(id).append(...new Table(table).parts);
}
