"use strict";
const source = document.getElementById("figures");
const figures = JSON.parse(source.textContent);
// The bar's tools would cover the legend, and one of them uploads the figure.
const config = { responsive: true, displayModeBar: false, showSendToCloud: false };

// A folded cell is drawn when it is opened, so that a study of many cells loads as fast as a study of one.
async function drawUnfolded() {
  for (const plot of document.querySelectorAll(".plot")) {
    if (!plot.data && !plot.closest("details:not([open])")) {
      await Plotly.newPlot(plot, { ...structuredClone(figures[plot.id]), config });
    }
  }
}

for (const cell of document.querySelectorAll("details.cell")) {
  cell.addEventListener("toggle", drawUnfolded);
}
// plotly takes any touch for a zoom, which stops the page from scrolling. A tap still reaches it, as a click.
for (const plot of document.querySelectorAll(".plot")) {
  plot.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
}
for (const button of document.querySelectorAll("button[data-figure]")) {
  const filename = button.dataset.figure;
  const size = { width: Number(source.dataset.exportWidth), height: figures[filename].layout.height };
  const plot = document.getElementById(filename);
  button.addEventListener("click", () => Plotly.downloadImage(plot, { format: "svg", filename, ...size }));
}
drawUnfolded();
