// The address holds the chosen model and enclave size, so Back and a shared address restore both.
const form = document.getElementById("filters");
const victims = [...document.querySelectorAll(".victim")];
const chosenVictim = () => victims[form.elements.victim.selectedIndex];

function enclaveSize() {
  const size = form?.elements.enclave.valueAsNumber;
  return size >= 0 ? size : Infinity;
}

function withinSize(victim, size) {
  const rows = [...victim.querySelectorAll('tr[data-verdict]:not([data-defense="none"])')];
  const fitting = rows.filter((row) => !row.matches(".too-large"));
  const named = (verdict) => fitting.filter(({ dataset }) => dataset.verdict === verdict).map(({ dataset }) => dataset.defense);
  const [held, unsettled] = [named("held"), named("open")];
  let answer = fitting.length ? "every defense that fits is broken" : "no defense that was tried fits";
  if (held.length) answer = `${held.join(", ")} held against the threat`;
  else if (unsettled.length) answer = `no defense has held. Not broken so far, but not shown to be safe: ${unsettled.join(", ")}`;
  return `Within ${size} MB, ${answer}.` + (fitting.length < rows.length ? " Larger ones are greyed out." : "");
}

function applyFilters() {
  const size = enclaveSize();
  for (const sized of document.querySelectorAll("[data-megabytes]")) {
    sized.classList.toggle("too-large", parseFloat(sized.dataset.megabytes) > size);
  }
  for (const victim of victims) {
    victim.hidden = victim !== chosenVictim();
    const answer = victim.querySelector(".answer");
    answer.dataset.unfiltered ??= answer.textContent;
    answer.textContent = size < Infinity ? withinSize(victim, size) : answer.dataset.unfiltered;
  }
}

// The address loses its #place, which would open a shared address far from the answer.
function remember(method, changed) {
  const { model, track } = chosenVictim().dataset;
  const address = new URL(location);
  address.search = new URLSearchParams({ model, track, ...(enclaveSize() < Infinity && { enclave: enclaveSize() }) });
  address.hash = "";
  // A page inside another, as in W&B, has no address of its own.
  if (window === top) history[method]({ changed }, "", address);
}

function filterAsAddressed() {
  const asked = new URLSearchParams(location.search);
  const linked = victims.find(({ id }) => `#${id}` === location.hash);
  const named = victims.find(({ dataset }) => ["model", "track"].every((key) => [null, dataset[key]].includes(asked.get(key))));
  if (linked || window === top) form.elements.victim.selectedIndex = victims.indexOf(linked ?? named ?? victims[0]);
  if (window === top) form.elements.enclave.value = parseFloat(asked.get("enclave")) >= 0 ? parseFloat(asked.get("enclave")) : "";
  document.getElementById("unknown").hidden = Boolean(linked ?? named);
  applyFilters();
  if (linked) {
    remember("replaceState");
    requestAnimationFrame(() => form.scrollIntoView());
  }
}

if (form) {
  form.addEventListener("input", ({ target }) => {
    // Typing a size is one step for Back, however many digits it has.
    const typing = target.name === "enclave" && history.state?.changed === "enclave";
    document.getElementById("unknown").hidden = true;
    applyFilters();
    remember(typing ? "replaceState" : "pushState", target.name);
  });
  form.addEventListener("submit", (event) => event.preventDefault());
  addEventListener("popstate", filterAsAddressed);
  filterAsAddressed();
}
