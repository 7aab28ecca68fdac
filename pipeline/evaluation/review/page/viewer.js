// The dialog that shows one file: which of its pictures to load, and the words around them.

/** Up to this size, the whole frame is sharpened with the full pictures once the reviewer stays on a file. */
const [MOST_EAGER_PIXELS, STAY_MS] = [40_000_000, 120];
const GAINS = [8, 16, 32, 2, 4];
/** The pictures that each view shows. */
const VIEWS = {
  wipe: ["before", "after"],
  pair: ["before", "after"],
  before: ["before"],
  after: ["after"],
  difference: ["before", "after"],
  mask: ["before", "mask"],
};

function factsOf(file, mark) {
  const { flags, repairs, leftOut, overrides, gain, pages, account } = file.traits;
  const facts = [
    [mark?.done ? "Applied" : "Marked", mark && settingsLabel(mark.settings), mark?.done ? "done" : "pending"],
    ["Flags", flags.join(", "), "flag"],
    ["Changed", file.changed !== null && `${levels(file.changed)} of 255`],
    ["Noise", file.noise !== null && `${levels(file.noise)} of 255`],
    ["Repairs", repairs.join(", ") || (!file.error && "none")],
    ["Size", file.width && `${whole(file.width)} × ${whole(file.height)}`],
    ["Pages", pages > 1 && `${whole(pages)}, of which this is the first`],
    ["Shown", gain > 1 && `${gain} times as bright as it is stored`],
    ["Correction in force", settingsText(overrides)],
    ["Left out", leftOut.join(", "), "flag"],
    ["Done", account],
  ];
  return facts.filter(([, value]) => value).map(([name, value, kind = ""]) => (
    element("div", kind, element("dt", "", name), element("dd", "", value))
  ));
}

class Viewer {
  dialog = byId("viewer");
  stage = new Stage(() => this.#redraw());
  #stayed = false;
  #timer = 0;
  #frame = 0;

  constructor(marks) {
    this.marks = marks;
    this.dialog.addEventListener("close", () => this.dialog.open || this.#release());
  }

  show(file, index, count) {
    this.#release();
    const pictures = (this.stage.pictures = new Pictures(file, () => this.#redraw()));
    this.#stayed = false;
    this.#timer = setTimeout(() => pictures.ready.then(() => {
      this.#stayed ||= pictures === this.stage.pictures;
      this.#redraw();
    }), STAY_MS);
    Object.assign(byId("name"), { textContent: file.id, title: file.id });
    byId("place").textContent = `${whole(index + 1)} of ${whole(count)}`;
    for (const [id, href] of [["original", file.originalUrl], ["copy", file.copyUrl]]) {
      if (!href && document.activeElement === byId(id)) byId("stage").focus();
      Object.assign(byId(id), { href: href ?? "", hidden: !href });
    }
    this.showFacts();
    if (!this.dialog.open) this.dialog.showModal();
    this.#redraw();
  }

  showFacts() {
    const file = this.stage.pictures?.file;
    if (file) byId("facts").replaceChildren(...factsOf(file, this.marks.of(file)));
  }

  setView(view) {
    const { stage } = this;
    if (view === "difference" && stage.view === view) stage.gain = GAINS[GAINS.indexOf(stage.gain) + 1] ?? GAINS[0];
    stage.view = view;
    this.#redraw();
  }

  #release() {
    clearTimeout(this.#timer);
    this.stage.pictures?.close();
    this.stage.pictures = null;
  }

  #redraw() {
    byId("stage").ariaBusy = true;
    this.#frame ||= requestAnimationFrame(() => {
      this.#frame = 0;
      if (this.stage.pictures) this.#draw();
    });
  }

  #draw() {
    const { stage, stage: { pictures, view, zoom } } = this;
    const { size, file } = pictures;
    const wanted = zoom !== null || !pictures.best("after") || size.width * size.height <= MOST_EAGER_PIXELS;
    if (this.#stayed && wanted) for (const side of pictures.sides) pictures.loadFull(side);
    stage.draw();
    const captions = { before: "Before", after: "After", difference: `Difference × ${stage.gain}`, mask: "Mask" };
    byId("left-caption").textContent = size ? captions[view] ?? "Before" : "";
    byId("right-caption").textContent = size && !captions[view] ? "After" : "";
    byId("zoom").textContent = size ? `${Math.round(100 * stage.scale)}%` : "";
    for (const name of [...Object.keys(VIEWS), "zoom"]) {
      this.dialog.querySelector(`[data-do=${name}]`).ariaPressed = name === view || (name === "zoom" && zoom !== null);
    }
    const busy = !this.#stayed || pictures.loading;
    const remarks = [
      file.error,
      ...VIEWS[view].map((side) => (side !== "after" || file.copyUrl) && pictures.remark(side, zoom !== null)),
      busy && zoom !== null && "Loading the full size…",
      view === "mask" && !file.traits.masked && (file.key ? "This file has no mask." : "No mask was stored."),
      view === "difference" && !busy && pictures.alike() && pictures.lossy
        && "This is the difference of JPEG previews, so some of its faint grain is theirs.",
    ];
    const notice = remarks.filter(Boolean).join("\n");
    if (byId("notice").textContent !== notice) byId("notice").textContent = notice;
    byId("stage").ariaBusy = busy;
  }
}
