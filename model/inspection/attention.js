"use strict";

// Okabe and Ito's colours, with their yellow replaced by one that shows on white.
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#555555"];
const FAINTEST_LINE = 0.004;
// One token's lines do not pile up, so they can be drawn more strongly.
const FOCUS_GAIN = 3;
const LARGEST_SQUARE = 64;

const { levels, runs } = JSON.parse(document.getElementById("data").textContent);
const range = (count) => [...Array(count).keys()];
const colour = (head) => COLOURS[head % COLOURS.length];
const allHeads = range(Math.max(...runs.map((run) => run.heads)));
// `held` has a token for each way of cutting the text.
const state = { layer: 0, heads: new Set(allHeads), combining: false, pointed: null, held: {} };

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function change(changes) {
  Object.assign(state, changes);
  draw();
}

// A shorter block ends the same tokens sooner.
function cutAlike(one, other) {
  return one.tokens.slice(0, other.tokens.length).every((label, position) => label === other.tokens[position]);
}

function hold(focus) {
  const held = state.held[focus.cut];
  const isHeld = held?.side === focus.side && held.position === focus.position;
  change({ held: { ...state.held, [focus.cut]: isHeld ? null : focus } });
}

function chooseHead(head, event, layer = state.layer) {
  const combines = state.combining || event.shiftKey || event.ctrlKey || event.metaKey;
  const heads = new Set(combines && layer === state.layer ? state.heads : []);
  if (!heads.delete(head)) heads.add(head);
  change({ layer, heads });
}

class Panel {
  constructor(run, section) {
    Object.assign(this, run);
    const text = atob(run.weights);
    this.bytes = new Uint8Array(text.length);
    for (let index = 0; index < text.length; index++) this.bytes[index] = text.charCodeAt(index);
    // Runs that cut the text alike share the token in focus.
    this.cut = runs.findIndex((other) => cutAlike(run, other));
    this.canvas = section.querySelector(".lines canvas");
    this.buttons = { from: this.addTokens(section, "from"), to: this.addTokens(section, "to") };
    this.squares = this.addOverview(section.querySelector(".overview"));
  }

  // Each head is stored as the rows of its lower triangle, in two bytes a weight.
  weight(layer, head, from, to) {
    if (to > from) return 0;
    const count = this.tokens.length;
    const index = ((layer * this.heads + head) * count * (count + 1)) / 2 + (from * (from + 1)) / 2 + to;
    return (this.bytes[2 * index] + 256 * this.bytes[2 * index + 1]) / levels;
  }

  addTokens(section, side) {
    const column = section.querySelector(`.${side}`);
    // Not on each token, or every line would be drawn again on the way from one to the next.
    column.onpointerleave = () => change({ pointed: null });
    return this.tokens.map((label, position) => {
      const focus = { cut: this.cut, side, position };
      const button = add(column, "button", {
        className: "token",
        title: label,
        onpointerenter: () => change({ pointed: focus }),
        onclick: () => hold(focus),
      });
      add(button, "bdi", { textContent: label, dir: "ltr" });
      add(button, "small");
      return button;
    });
  }

  addOverview(grid) {
    grid.style.setProperty("--heads", this.heads);
    add(grid, "span", { textContent: "Head" });
    for (const head of range(this.heads)) add(grid, "span", { textContent: head + 1 });
    return range(this.layers).flatMap((layer) => {
      add(grid, "span", { textContent: `Layer ${layer + 1}` });
      return range(this.heads).map((head) => {
        const button = add(grid, "button", { title: `Layer ${layer + 1}, head ${head + 1}` });
        button.onclick = (event) => {
          chooseHead(head, event, layer);
          grid.closest("section").scrollIntoView();
        };
        this.drawSquare(add(button, "canvas"), layer, head);
        return { layer, head, button };
      });
    });
  }

  // A pixel that covers several pairs shows the strongest, so that a thin stripe survives.
  drawSquare(canvas, layer, head) {
    const count = this.tokens.length;
    const size = (canvas.width = canvas.height = Math.min(count, LARGEST_SQUARE));
    const image = new ImageData(size, size);
    const rgb = [1, 3, 5].map((start) => parseInt(colour(head).slice(start, start + 2), 16));
    for (let pixel = 0; pixel < size * size; pixel++) image.data.set(rgb, 4 * pixel);
    for (let from = 0; from < count; from++) {
      for (let to = 0; to <= from; to++) {
        const alpha = 4 * (size * Math.floor((from * size) / count) + Math.floor((to * size) / count)) + 3;
        image.data[alpha] = Math.max(image.data[alpha], 255 * Math.sqrt(this.weight(layer, head, from, to)));
      }
    }
    canvas.getContext("2d").putImageData(image, 0, 0);
  }

  draw() {
    const heads = state.layer < this.layers ? [...state.heads].filter((head) => head < this.heads) : [];
    const focus = state.pointed?.cut === this.cut ? state.pointed : state.held[this.cut];
    const drawn = focus?.position >= this.tokens.length ? [] : heads;
    this.drawLines(drawn, focus);
    this.showShares(drawn, focus);
    for (const { layer, head, button } of this.squares) {
      button.ariaPressed = layer === state.layer && heads.includes(head);
    }
  }

  drawLines(heads, focus) {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    // A canvas may be at most 32,767 pixels tall.
    const scale = Math.min(devicePixelRatio, 2);
    Object.assign(this.canvas, { width: width * scale, height: height * scale });
    const pen = this.canvas.getContext("2d");
    pen.scale(scale, scale);
    pen.lineWidth = 2;
    if (!heads.length) {
      Object.assign(pen, { font: "13px sans-serif", textAlign: "center" });
      const lack = focus?.position >= this.tokens.length ? "Past this model's block" : "Not in this model";
      pen.fillText(state.heads.size ? lack : "Choose a head", width / 2, 15, width);
    }
    const y = (position) => ((position + 0.5) * height) / this.tokens.length;
    const ends = (side) => (focus?.side === side ? [focus.position] : range(this.tokens.length));
    const targets = ends("to");
    const gain = (focus ? FOCUS_GAIN : 1) / Math.sqrt(heads.length);
    for (const head of heads) {
      pen.strokeStyle = colour(head);
      for (const from of ends("from")) {
        for (const to of targets) {
          const strength = Math.min(1, gain * this.weight(state.layer, head, from, to));
          if (strength < FAINTEST_LINE) continue;
          pen.globalAlpha = strength;
          pen.beginPath();
          pen.moveTo(0, y(from));
          pen.lineTo(width, y(to));
          pen.stroke();
        }
      }
    }
  }

  // Beside each token across from the focus: the mean weight between the two, over the chosen heads.
  showShares(heads, focus) {
    for (const [side, buttons] of Object.entries(this.buttons)) {
      buttons.forEach((button, position) => {
        let share = 0;
        if (focus && focus.side !== side) {
          const pair = side === "to" ? [focus.position, position] : [position, focus.position];
          for (const head of heads) share += this.weight(state.layer, head, ...pair) / heads.length;
        }
        button.style.setProperty("--share", share);
        button.lastChild.textContent = share < 0.005 ? "" : `${Math.round(100 * share)}%`;
        button.classList.toggle("focus", focus?.side === side && focus.position === position);
      });
    }
  }
}

const sections = document.querySelectorAll("section");
const panels = runs.map((run, index) => new Panel(run, sections[index]));

const layerChoice = document.getElementById("layer");
for (const layer of range(Math.max(...runs.map((run) => run.layers)))) {
  add(layerChoice, "option", { value: layer, textContent: layer + 1 });
}
layerChoice.onchange = () => change({ layer: Number(layerChoice.value) });

const headButtons = allHeads.map((head) => {
  const button = add(document.getElementById("heads"), "button", { textContent: head + 1 });
  button.style.setProperty("--colour", colour(head));
  button.onclick = (event) => chooseHead(head, event);
  return button;
});
document.getElementById("all-heads").onclick = () => change({ heads: new Set(allHeads) });
// A touch screen has no Shift key.
const combine = document.getElementById("combine");
combine.onchange = () => change({ combining: combine.checked });

function draw() {
  layerChoice.value = state.layer;
  headButtons.forEach((button, head) => (button.ariaPressed = state.heads.has(head)));
  for (const panel of panels) panel.draw();
}

// This also makes the first drawing.
new ResizeObserver(draw).observe(document.querySelector("main"));
