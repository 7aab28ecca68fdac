// The contact sheet. Only the cells in sight exist.

const [CELL_WIDTH, CELL_HEIGHT, GRID_MARGIN] = [200, 204, 8];
/** Browsers lay out no box over about 17 million pixels. A longer sheet scrolls faster than its scrollbar. */
const MOST_HEIGHT = 8_000_000;

function badges(file, mark) {
  const badge = (kind, text) => element("span", `badge path ${kind}`, text);
  const { flags, overrides } = file.traits;
  const made = flags.map((flag) => badge(flag === "failed" ? "failed" : "", flag));
  if (mark && !mark.done) return [badge("pending", settingsLabel(mark.settings)), ...made];
  if (mark) return [badge("done", "applied"), ...made];
  return overrides.length ? [badge("corrected", "corrected"), ...made] : made;
}

/** The first of the file's pictures that loads. */
function thumbnail(file) {
  const urls = [file.previewUrl(".jpg"), file.fresh(file.copyUrl)].filter(Boolean);
  const words = () => element("p", file.error ? "bad" : "quiet", file.error ?? "No picture that a browser can show.");
  if (!urls.length) return words();
  const image = Object.assign(new Image(), { alt: "", decoding: "async", draggable: false, src: urls.shift() });
  image.onerror = () => (urls.length ? (image.src = urls.shift()) : image.replaceWith(words()));
  return image;
}

class Grid {
  files = [];
  index = 0;
  #box = byId("grid");
  #cells = new Map();
  /** How far down the sheet the view starts, and the scrollbar's position for that. */
  #top = 0;
  #scrolled = 0;

  constructor(marks, onOpen) {
    this.marks = marks;
    this.#box.addEventListener("scroll", () => {
      if (this.#box.scrollTop === this.#scrolled) return;
      this.#scrolled = this.#box.scrollTop;
      this.#top = this.#scrolled * this.#speed;
      this.draw();
    });
    this.#box.addEventListener("click", ({ target }) => {
      const cell = target.closest(".cell");
      if (!cell) return;
      this.select(cell.index);
      onOpen();
    });
    new ResizeObserver(() => this.select(this.index)).observe(this.#box);
  }

  get file() {
    return this.files[this.index];
  }

  get columns() {
    return Math.max(1, Math.floor((this.#box.clientWidth - 2 * GRID_MARGIN) / CELL_WIDTH));
  }

  /** How many files one page of scrolling passes. */
  get pageful() {
    return this.columns * Math.max(1, Math.floor(this.#box.clientHeight / CELL_HEIGHT));
  }

  get #height() {
    return Math.ceil(this.files.length / this.columns) * CELL_HEIGHT + 2 * GRID_MARGIN;
  }

  get #speed() {
    const view = this.#box.clientHeight;
    return Math.max(1, (this.#height - view) / (MOST_HEIGHT - view));
  }

  show(files, index = 0) {
    this.files = files;
    this.#top = 0;
    byId("empty").hidden = files.length > 0;
    this.select(index);
  }

  /** Make a file the current one, and bring it into sight. */
  select(index) {
    this.index = clamp(index, 0, this.files.length - 1);
    const view = this.#box.clientHeight;
    const rowTop = Math.floor(this.index / this.columns) * CELL_HEIGHT;
    const inSight = clamp(this.#top, rowTop + CELL_HEIGHT + 2 * GRID_MARGIN - view, rowTop);
    this.#top = clamp(inSight, 0, this.#height - view);
    byId("extent").style.height = `${Math.min(this.#height, MOST_HEIGHT)}px`;
    byId("cells").style.height = `${view}px`;
    this.#box.scrollTop = this.#top / this.#speed;
    this.#scrolled = this.#box.scrollTop;
    byId("current").textContent = this.file?.id ?? "";
    this.draw();
  }

  draw() {
    const { columns, files } = this;
    const width = Math.floor((this.#box.clientWidth - 2 * GRID_MARGIN) / columns);
    const first = Math.max(0, Math.floor(this.#top / CELL_HEIGHT) - 1) * columns;
    const end = Math.min(files.length, (Math.ceil((this.#top + this.#box.clientHeight) / CELL_HEIGHT) + 1) * columns);
    const cells = new Map();
    for (let index = first; index < end; index++) {
      const file = files[index];
      const cell = Object.assign(this.#cells.get(file) ?? this.#cell(file), {
        index, id: `file-${index}`, ariaSelected: index === this.index,
        ariaPosInSet: index + 1, ariaSetSize: files.length,
      });
      Object.assign(cell.style, {
        left: `${GRID_MARGIN + (index % columns) * width}px`,
        top: `${Math.round(GRID_MARGIN + Math.floor(index / columns) * CELL_HEIGHT - this.#top)}px`,
        width: `${width}px`,
        height: `${CELL_HEIGHT}px`,
      });
      const mark = this.marks.of(file);
      if (cell.mark !== mark) cell.querySelector(".badges").replaceChildren(...badges(file, mark));
      cell.mark = mark;
      cells.set(file, cell);
    }
    // Without its source, a picture that was scrolled past stops loading.
    for (const [file, cell] of this.#cells) if (!cells.has(file)) cell.querySelector("img")?.removeAttribute("src");
    const [wanted, present] = [[...cells.values()], byId("cells").children];
    if (wanted.length !== present.length || wanted.some((cell, place) => cell !== present[place])) {
      byId("cells").replaceChildren(...wanted);
    }
    this.#cells = cells;
    if (cells.has(this.file)) this.#box.setAttribute("aria-activedescendant", `file-${this.index}`);
    else this.#box.removeAttribute("aria-activedescendant");
  }

  #cell(file) {
    const cell = element("div", "cell",
      element("div", "picture", thumbnail(file), element("div", "badges")),
      element("span", "name path", file.name),
      element("span", "amount quiet", levels(file.changed)),
      element("span", "folder path quiet", file.folder));
    return Object.assign(cell, { role: "option", title: file.id, mark: null });
  }
}
