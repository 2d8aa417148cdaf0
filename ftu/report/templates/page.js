const views = new Map(JSON.parse(document.getElementById("views").textContent));
const dialog = document.querySelector("dialog");
const compare = new Intl.Collator("en", { numeric: true }).compare;

const createElement = (tag, properties, ...children) => {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
};

// The image, and beside it a grey copy under the layer of colours.
const createImagePair = (view, title) => [
  createElement("img", { src: view.image, alt: `${title}: ${view.title}` }),
  createElement("img", { src: view.image, alt: "", className: "grey" }),
  createElement("img", { src: view.layer, alt: "Its masks, in the colours of the key", className: "layer" }),
];

for (const opener of document.querySelectorAll("[data-view]")) {
  const { view: key, title, panel } = opener.dataset;
  opener.querySelector(".pair")?.append(...createImagePair(views.get(key).at(panel), title));
  opener.addEventListener("click", () => {
    document.getElementById("dialog-title").textContent = title;
    const figures = views.get(key).map((view) =>
      createElement("figure", {}, createElement("figcaption", {}, view.title), createElement("div", { className: "pair" }, ...createImagePair(view, title))));
    document.getElementById("dialog-views").replaceChildren(...figures);
    dialog.showModal();
    dialog.scrollTop = 0;
    history.pushState("dialog", ""); // so that the Back button closes it
  });
}

addEventListener("popstate", () => dialog.close());
dialog.addEventListener("close", () => {
  if (history.state === "dialog" && !dialog.open) history.back();
});
dialog.addEventListener("click", ({ clientX, clientY, target }) => {
  const { left, right, top, bottom } = dialog.getBoundingClientRect();
  const isOutside = clientX < left || clientX > right || clientY < top || clientY > bottom;
  if (target === dialog && isOutside) dialog.close();
});

for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => {
    const heading = button.parentElement;
    const body = heading.closest("table").tBodies[0];
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.cells) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const getText = (row) => row.cells[heading.cellIndex].textContent;
    body.append(...[...body.rows].sort((first, second) => sign * compare(getText(first), getText(second))));
  });
}
