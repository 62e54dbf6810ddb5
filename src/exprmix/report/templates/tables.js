// Clicking a heading sorts its table, and clicking again reverses it. Empty cells stay last.
const collator = new Intl.Collator("en", { numeric: true });
for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => {
    const heading = button.parentElement, table = heading.closest("table");
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    const getText = (row) => row.cells[heading.cellIndex].textContent;
    const parseNumber = (value) => Number(value.replaceAll(",", ""));
    const compare = heading.classList.contains("number") ? (a, b) => parseNumber(a) - parseNumber(b) : collator.compare;
    const rows = [...table.tBodies[0].rows];
    rows.sort((a, b) => !getText(a) - !getText(b) || sign * compare(getText(a), getText(b)));
    table.tBodies[0].append(...rows);
    for (const other of heading.parentElement.cells) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
  });
}
