const form = document.getElementById("filters");

function filter() {
  const { track, model, enclave } = Object.fromEntries(new FormData(form));
  const [header, ...rows] = document.getElementById("overview").rows;
  const fits = (cell) => enclave === "" || parseFloat(cell.dataset.megabytes) <= Number(enclave);
  const wanted = [...header.cells].filter(
    ({ dataset }) => dataset.track && [dataset.track, ""].includes(track) && [dataset.model, ""].includes(model),
  );
  for (const row of [header, ...rows]) {
    for (const cell of [...row.cells].slice(1)) {
      cell.hidden = !wanted.includes(header.cells[cell.cellIndex]);
      cell.classList.toggle("too-large", "verdict" in cell.dataset && !fits(cell));
    }
    row.hidden = row !== header && !row.querySelector("td[data-verdict]:not([hidden], .too-large)");
  }
  const sentence = (column) => {
    const standing = rows.map((row) => row.cells[column.cellIndex]).filter((cell) => cell.dataset.stands === "1" && fits(cell));
    const names = standing.map((cell) => `${cell.parentElement.cells[0].textContent} (${cell.dataset.verdict})`);
    return `${column.textContent}: ${names.length ? `${names.join(", ")} can be used` : "nothing that we tried fits and stands"}.`;
  };
  const lines = !(track || model || enclave) ? [] : wanted.length ? wanted.map(sentence) : ["This model has no results on this track."];
  const paragraphs = lines.map((textContent) => Object.assign(document.createElement("p"), { textContent }));
  document.getElementById("standing").replaceChildren(...paragraphs);
}

function remember() {
  const address = new URL(location);
  address.search = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  // A page inside another, as in W&B, has no address of its own.
  if (window === top) history.replaceState(null, "", address);
}

if (form) {
  const asked = new URLSearchParams(location.search);
  for (const field of form.elements) {
    const value = asked.get(field.name) ?? "";
    const valid = field.options ? [...field.options].some((option) => option.value === value) : Number(value) >= 0;
    field.value = valid ? value : "";
  }
  form.addEventListener("input", () => (filter(), remember()));
  form.addEventListener("submit", (event) => event.preventDefault());
  filter();
}
