// Drawing one file's pictures, with zoom and pan. A page on disk may draw and blend pictures, but not read them.
// Lengths are in the screen's own pixels, so that at full size one of them shows one pixel of the copy.

const MOST_ZOOM = 16;
const [BACKDROP, MASK_COLOUR] = ["#1c1c1c", "#ff30d0"];

class Stage {
  view = "wipe";
  gain = 8;
  /** The border between before and after, as a share of what is in sight. */
  border = 0.5;
  /** Null for the whole frame. */
  zoom = null;
  /** As shares of the picture, so that the next file opens at the same place. */
  centre = { x: 0.5, y: 0.5 };
  pictures = null;
  #canvas = byId("stage");
  #scratch = document.createElement("canvas");

  constructor(onChange) {
    this.onChange = onChange;
    this.#followPointer();
    new ResizeObserver(onChange).observe(this.#canvas);
  }

  get #pane() {
    return { width: Math.floor(this.#canvas.width / (this.view === "pair" ? 2 : 1)), height: this.#canvas.height };
  }

  get #fit() {
    const [pane, size] = [this.#pane, this.pictures.size];
    return Math.min(pane.width / size.width, pane.height / size.height);
  }

  get scale() {
    return this.zoom ?? this.#fit;
  }

  /** Where the picture lies in its pane. */
  get #box() {
    const [pane, size] = [this.#pane, this.pictures.size];
    const [width, height] = [size.width * this.scale, size.height * this.scale];
    const start = (room, length, centre) => (
      Math.round(length <= room ? (room - length) / 2 : clamp(room / 2 - centre * length, room - length, 0))
    );
    return { x: start(pane.width, width, this.centre.x), y: start(pane.height, height, this.centre.y), width, height };
  }

  /** The stretch of the pane, from left to right, that the picture covers. */
  get #span() {
    const { x, width } = this.#box;
    return { left: Math.max(0, x), width: Math.min(width, this.#pane.width) };
  }

  get #borderX() {
    return Math.round(this.#span.left + this.border * this.#span.width);
  }

  /** `point` in the pane keeps showing the same part of the picture. */
  zoomTo(zoom, point) {
    if (!this.pictures.size) return;
    const [pane, old] = [this.#pane, this.#box];
    this.zoom = zoom;
    if (point) {
      const { width, height } = this.#box;
      this.centre = {
        x: (point.x - old.x) / old.width + (pane.width / 2 - point.x) / width,
        y: (point.y - old.y) / old.height + (pane.height / 2 - point.y) / height,
      };
    }
    this.onChange();
  }

  toggleZoom(point) {
    this.zoomTo(this.zoom === null ? 1 : null, point);
  }

  /** To the next power of two, in or out. The whole frame lies among them. */
  stepZoom(direction, point) {
    if (!this.pictures.size) return;
    const now = Math.log2(this.scale);
    const zoom = Math.min(2 ** (direction > 0 ? Math.floor(now) + 1 : Math.ceil(now) - 1), MOST_ZOOM);
    if (direction > 0 && zoom <= this.scale) return;
    this.zoomTo(zoom < Math.min(1, this.#fit) ? null : zoom, point);
  }

  /** By shares of the pane. */
  pan(across, down) {
    if (!this.pictures.size) return;
    const [pane, box] = [this.#pane, this.#box];
    this.centre = {
      x: (pane.width * (0.5 + across) - box.x) / box.width,
      y: (pane.height * (0.5 + down) - box.y) / box.height,
    };
    this.onChange();
  }

  moveBorder(share) {
    this.border = clamp(share, 0, 1);
    this.onChange();
  }

  draw() {
    const canvas = this.#canvas;
    canvas.width = this.#scratch.width = Math.max(2, Math.round(canvas.clientWidth * devicePixelRatio));
    canvas.height = this.#scratch.height = Math.max(1, Math.round(canvas.clientHeight * devicePixelRatio));
    if (!this.pictures.size) return;
    const context = canvas.getContext("2d");
    const side = (name) => this.pictures.at(name, this.#box.width);
    if (this.view === "difference") this.#difference(context);
    else if (this.view === "mask") this.#mask(context, side("before") ?? side("after"), side("mask"));
    else if (this.view === "before" || this.view === "after") this.#paint(context, side(this.view));
    else this.#both(context, side("before"), side("after"));
    this.#map(context);
  }

  /** Onto an opaque ground, so that transparent pictures blend like any others. */
  #paint(context, bitmap, shift = 0) {
    if (!bitmap) return;
    const { x, y, width, height } = this.#box;
    context.fillStyle = BACKDROP;
    context.fillRect(x + shift, y, width, height);
    // Zoomed in, the copy's own pixels show. An original with fewer stays smooth, as a plain enlargement would be.
    context.imageSmoothingEnabled = !(this.zoom >= 1 && bitmap.width >= this.pictures.size.width);
    context.imageSmoothingQuality = "high";
    context.drawImage(bitmap, x + shift, y, width, height);
  }

  #both(context, before, after) {
    const { width, height } = this.#canvas;
    const [border, shift] = this.view === "pair" ? [this.#pane.width, this.#pane.width] : [this.#borderX, 0];
    for (const [bitmap, left, right, offset] of [[before, 0, border, 0], [after, border, width, shift]]) {
      context.save();
      context.beginPath();
      context.rect(left, 0, right - left, height);
      context.clip();
      this.#paint(context, bitmap, offset);
      context.restore();
    }
    context.fillStyle = BACKDROP;
    context.fillRect(border - 2, 0, 4, height);
    if (this.view === "pair") return;
    context.fillStyle = "#fff";
    context.fillRect(border - 1, 0, 2, height);
    context.beginPath();
    context.arc(border, height / 2, 8 * devicePixelRatio, 0, 2 * Math.PI);
    context.fill();
    context.stroke();
  }

  #difference(context) {
    const [before, after] = this.pictures.alike() ?? [];
    this.#paint(context, before);
    this.#paint(this.#scratch.getContext("2d"), after);
    context.globalCompositeOperation = "difference";
    context.drawImage(this.#scratch, 0, 0);
    context.globalCompositeOperation = "lighter";
    for (let gain = 1; gain < this.gain; gain *= 2) context.drawImage(this.#canvas, 0, 0);
    context.globalCompositeOperation = "source-over";
  }

  #mask(context, picture, mask) {
    this.#paint(context, picture);
    if (!mask) return;
    const { x, y, width, height } = this.#box;
    const tinted = this.#scratch.getContext("2d");
    this.#paint(tinted, mask);
    Object.assign(tinted, { globalCompositeOperation: "multiply", fillStyle: MASK_COLOUR });
    tinted.fillRect(x, y, width, height);
    context.fillStyle = "#0008";
    context.fillRect(x, y, width, height);
    context.globalCompositeOperation = "lighten";
    context.drawImage(this.#scratch, 0, 0);
    context.globalCompositeOperation = "source-over";
  }

  /** The whole frame in a corner, with the part that is in sight. */
  #map(context) {
    const [pane, box, picture] = [this.#pane, this.#box, this.pictures.at("after", 0)];
    if (!picture || (box.width <= pane.width + 1 && box.height <= pane.height + 1)) return;
    const scale = (140 * devicePixelRatio) / Math.max(box.width, box.height);
    const [width, height] = [box.width * scale, box.height * scale];
    context.translate(this.#canvas.width - width - 12, this.#canvas.height - height - 12);
    Object.assign(context, { imageSmoothingEnabled: true, fillStyle: BACKDROP, strokeStyle: "#fff", lineWidth: 2 });
    context.fillRect(-3, -3, width + 6, height + 6);
    context.drawImage(picture, 0, 0, width, height);
    context.strokeRect(
      Math.max(0, -box.x) * scale, Math.max(0, -box.y) * scale,
      Math.min(width, pane.width * scale), Math.min(height, pane.height * scale));
  }

  #followPointer() {
    const canvas = this.#canvas;
    const pointOf = ({ offsetX, offsetY }) => ({ x: offsetX * devicePixelRatio, y: offsetY * devicePixelRatio });
    const inPane = ({ x, y }) => ({ x: x % this.#pane.width, y });
    const wipes = ({ x }) => (
      this.view === "wipe" && (this.zoom === null || Math.abs(x - this.#borderX) < 14 * devicePixelRatio)
    );
    let [drag, turned] = [null, 0];
    canvas.addEventListener("pointerdown", (event) => {
      if (!this.pictures.size || event.button) return;
      canvas.setPointerCapture(event.pointerId);
      drag = { last: pointOf(event), wipes: wipes(pointOf(event)) };
    });
    canvas.addEventListener("pointermove", (event) => {
      if (!this.pictures.size) return;
      const [point, pane] = [pointOf(event), this.#pane];
      if (!drag) canvas.style.cursor = wipes(point) ? "ew-resize" : this.zoom === null ? "" : "grab";
      else if (drag.wipes) this.moveBorder((point.x - this.#span.left) / this.#span.width);
      else this.pan((drag.last.x - point.x) / pane.width, (drag.last.y - point.y) / pane.height);
      if (drag) drag.last = point;
    });
    canvas.addEventListener("lostpointercapture", () => (drag = null));
    canvas.addEventListener("dblclick", (event) => this.toggleZoom(inPane(pointOf(event))));
    canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      // A touchpad sends many small turns for one stroke.
      turned += event.deltaY;
      if (Math.abs(turned) < 50) return;
      this.stepZoom(-Math.sign(turned), inPane(pointOf(event)));
      turned = 0;
    }, { passive: false });
  }
}
