// Loading one file's pictures: first the reduced frames, and then those at full size.

const JPEG_BLOCK = 16;

/** Decoded once, so that panning does not decode it again. Null if it cannot be opened. */
async function loadBitmap(url) {
  if (!url) return null;
  try {
    const image = new Image();
    await new Promise((onload, onerror) => Object.assign(image, { onload, onerror, src: url }));
    return await createImageBitmap(image);
  } catch {
    return null;
  }
}

class Pictures {
  /** Each by its side: before, after or mask. At full size, null stands for one that could not be used. */
  #frames = {};
  #full = {};
  #asked = new Map();
  #closed = false;

  constructor(file, onLoad) {
    this.file = file;
    this.onLoad = () => this.#closed || onLoad();
    this.sides = file.traits.masked ? ["before", "after", "mask"] : ["before", "after"];
    this.ready = this.#loadFrames().then(this.onLoad);
  }

  /** In pixels of the copy, to which the other pictures are stretched. */
  get size() {
    const { width, height } = this.file.width ? this.file : this.best("after") ?? this.best("before") ?? {};
    return width ? { width, height } : null;
  }

  get loading() {
    return this.#asked.size > Object.keys(this.#full).length;
  }

  best(side) {
    return this.#full[side] ?? this.#frames[side];
  }

  /** The smallest picture that has so many pixels across. A mask's frame also keeps specks that scaling would lose. */
  at(side, width) {
    const enough = side === "mask" ? width < this.size.width / 2 : this.#frames[side]?.width >= width;
    return (enough && this.#frames[side]) || this.best(side);
  }

  /** Before and after in the same quality, since a frame differs from a full picture wherever there is detail. */
  alike() {
    const from = this.#full.before && this.#full.after ? this.#full : this.#frames;
    return from.before && from.after ? [from.before, from.after] : null;
  }

  loadFull(side) {
    if (!this.#asked.has(side)) this.#asked.set(side, this.#loadFull(side).then(this.onLoad));
  }

  /** What the reviewer should know about a picture that is not the real one at full size. */
  remark(side, zoomed) {
    const [name, full] = [{ before: "The original", after: "The copy", mask: "The mask" }[side], this.#full[side]];
    if (full === null) {
      const cause = this.#url(side)
        ? "cannot be opened: it has moved or changed, or this browser cannot show it"
        : "is not within this page's reach";
      return `${name} ${cause}.${this.#frames[side] ? " This is its reduced frame." : ""}`;
    }
    const width = side === "after" ? this.file.width : this.file.originalWidth;
    const reduced = zoomed && this.file.traits.full.includes(side) && full?.width < width;
    return reduced ? `${name} is too large for a browser, and is shown reduced.` : "";
  }

  /** Whether the difference would show a JPEG's artefacts too. */
  get lossy() {
    return this.file.traits.full.length > 0 || !(this.#full.before && this.#full.after);
  }

  close() {
    this.#closed = true;
    for (const bitmap of [...Object.values(this.#frames), ...Object.values(this.#full)]) bitmap?.close();
  }

  #url(side) {
    const { file } = this;
    if (side === "mask") return file.previewUrl(".mask.png");
    if (file.traits.full.includes(side)) return file.previewUrl(`.${side}.jpg`);
    return file.fresh(side === "before" ? file.originalUrl : file.copyUrl);
  }

  /** They lie one below the other in one JPEG. */
  async #loadFrames() {
    const { frameWidth, frameHeight } = this.file;
    const stack = await loadBitmap(this.file.previewUrl(".frames.jpg"));
    if (!stack) return;
    const pitch = JPEG_BLOCK * Math.ceil(frameHeight / JPEG_BLOCK);
    const cut = async (side, row) => [side, await createImageBitmap(stack, 0, row * pitch, frameWidth, frameHeight)];
    this.#frames = Object.fromEntries(await Promise.all(this.sides.map(cut)));
    stack.close();
    if (this.#closed) this.close();
  }

  async #loadFull(side) {
    let bitmap = await loadBitmap(this.#url(side));
    const { originalWidth, originalHeight, traits } = this.file;
    // An original of another size was replaced, or the browser has not turned it upright.
    const real = side === "before" && originalWidth && !traits.full.includes(side);
    if (real && bitmap && (bitmap.width !== originalWidth || bitmap.height !== originalHeight)) {
      bitmap.close();
      bitmap = null;
    }
    this.#full[side] = bitmap;
    if (this.#closed) this.close();
  }
}
