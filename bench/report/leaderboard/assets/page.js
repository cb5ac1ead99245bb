function theme(width) {
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
  const narrow = width < 600;
  const text = { labelColor: colour("--ink"), titleColor: colour("--faint"), labelFontSize: 12, titleFontSize: 12, labelLimit: 0 };
  const lines = { gridColor: colour("--grid"), domainColor: colour("--line"), tickColor: colour("--line") };
  return {
    background: "transparent",
    font: "system-ui, sans-serif",
    view: { stroke: null },
    axis: { ...text, ...lines },
    legend: { ...text, orient: "bottom", columns: narrow ? 2 : Math.floor(width / 160) },
    text: { color: colour("--faint"), fontSize: narrow ? 10 : 13 },
  };
}

// Only the picture of costs has these two signals: the line to bring forward, and the enclave's size.
function signal(figure, name, value) {
  if (figure?.matches(".costs")) figure.drawn?.view.signal(name, value).runAsync();
}

async function draw(figure) {
  const look = `${figure.clientWidth} ${dark.matches}`;
  if (figure.look !== look) {
    figure.look = look;
    const spec = JSON.parse(figure.querySelector("script").textContent);
    const width = Math.max(figure.clientWidth, spec.usermeta?.least ?? 0);
    const sized = { ...spec, width, autosize: { type: "fit-x", contains: "padding" } };
    const options = { actions: false, renderer: "svg", config: theme(width), tooltip: { theme: dark.matches ? "dark" : "light" } };
    figure.drawn?.finalize();
    figure.drawn = await vegaEmbed(figure.querySelector(".chart"), sized, options);
    figure.drawn.view.addEventListener("click", (_, item) => {
      if (item?.datum?.anchor) location.hash = item.datum.anchor;
    });
    figure.drawn.view.addEventListener("mouseover", (_, item) => signal(figure, "focus", item?.datum?.defense ?? null));
    figure.drawn.view.addEventListener("mouseout", () => signal(figure, "focus", null));
  }
  signal(figure, "enclave", enclaveSize());
}

let drawing = Promise.resolve();

function drawVisible() {
  const visible = () => [...document.querySelectorAll("figure")].filter((figure) => !figure.closest("[hidden], details:not([open])"));
  return (drawing = drawing.then(() => Promise.all(visible().map(draw))));
}

// Charts above the target move it when they are drawn, so the page scrolls to it afterwards.
async function openTarget() {
  const target = document.getElementById(location.hash.slice(1));
  for (let fold = target?.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
  target?.querySelector(":scope > summary")?.focus({ preventScroll: true });
  await drawVisible();
  if (target && `#${target.id}` === location.hash) target.scrollIntoView();
}

const dark = matchMedia("(prefers-color-scheme: dark)");
dark.addEventListener("change", drawVisible);
for (const event of ["resize", "input", "popstate"]) addEventListener(event, drawVisible);
addEventListener("toggle", drawVisible, { capture: true });
addEventListener("hashchange", openTarget);
// A link to the place that the address names already changes no hash.
addEventListener("click", ({ target }) => location.hash && target.closest("a")?.hash === location.hash && openTarget());
for (const row of document.querySelectorAll(".victim tr[data-defense]")) {
  const figure = row.closest(".victim").querySelector("figure");
  row.addEventListener("mouseenter", () => signal(figure, "focus", row.dataset.defense));
  row.addEventListener("mouseleave", () => signal(figure, "focus", null));
}
openTarget();
