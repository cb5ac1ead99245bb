function theme(width) {
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
  const narrow = width < 500;
  const text = { labelColor: colour("--ink"), titleColor: colour("--faint"), labelFontSize: 12, titleFontSize: 12 };
  const lines = { gridColor: colour("--line"), domainColor: colour("--line"), tickColor: colour("--line") };
  return {
    background: "transparent",
    font: "system-ui, sans-serif",
    view: { stroke: null },
    axis: { ...text, ...lines, labelLimit: narrow ? 130 : 220 },
    legend: { ...text, orient: "bottom", columns: narrow ? 2 : 3, labelLimit: 140 },
    text: { color: colour("--faint"), fontSize: narrow ? 10 : 13 },
  };
}

async function draw(figure) {
  const holder = figure.querySelector(".chart");
  const spec = JSON.parse(figure.querySelector("script").textContent);
  const width = Math.max(figure.clientWidth, spec.usermeta?.least ?? 0);
  const sized = { ...spec, width, autosize: { type: "fit-x", contains: "padding" } };
  const options = { actions: false, renderer: "svg", config: theme(width), tooltip: { theme: dark.matches ? "dark" : "light" } };
  figure.drawn?.finalize();
  figure.drawn = await vegaEmbed(holder, sized, options);
  figure.drawn.view.addEventListener("click", (_, item) => {
    if (item?.datum?.anchor) location.hash = item.datum.anchor;
  });
}

let drawing = Promise.resolve();
let drawnAt;

function drawAll() {
  drawnAt = innerWidth;
  drawing = drawing.then(() => Promise.all([...document.querySelectorAll(".setting[open] figure")].map(draw)));
}

function openTarget() {
  const target = document.getElementById(location.hash.slice(1));
  for (let fold = target?.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
  target?.querySelector("summary")?.focus();
}

const dark = matchMedia("(prefers-color-scheme: dark)");
dark.addEventListener("change", drawAll);
// A phone resizes its window whenever its address bar hides.
addEventListener("resize", () => innerWidth !== drawnAt && drawAll());
addEventListener("hashchange", openTarget);
for (const fold of document.querySelectorAll(".setting")) fold.addEventListener("toggle", drawAll);
// A link to the place that the address names already changes no hash.
addEventListener("click", (event) => event.target.hash === location.hash && openTarget());
openTarget();
