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
    const fitting = rows.map((row) => row.cells[column.cellIndex]).filter((cell) => "verdict" in cell.dataset && fits(cell));
    const named = (verdict) => fitting.filter((cell) => cell.dataset.verdict === verdict).map((cell) => cell.parentElement.cells[0].textContent);
    const [held, open] = [named("held"), named("open")];
    let answer = fitting.length ? "every defense that fits is broken" : "no defense that was tried fits";
    if (held.length) answer = `${held.join(", ")} held against the threat`;
    else if (open.length) answer = `no defense that fits has held. Not broken so far, but not shown to be safe: ${open.join(", ")}`;
    return `${column.textContent}: ${answer}.`;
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

function filterAsAddressed() {
  const asked = new URLSearchParams(location.search);
  for (const field of form.elements) {
    const value = asked.get(field.name) ?? "";
    const valid = field.options ? [...field.options].some((option) => option.value === value) : Number(value) >= 0;
    field.value = valid ? value : "";
  }
  filter();
}

if (form) {
  form.addEventListener("input", () => (filter(), remember()));
  form.addEventListener("submit", (event) => event.preventDefault());
  if (window === top) addEventListener("popstate", filterAsAddressed);
  filterAsAddressed();
}
