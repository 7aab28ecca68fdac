// The page as a whole: what each button and key does.

const marks = new Marks(showMarks);
const query = new Query(marks);
const viewer = new Viewer(marks);
const grid = new Grid(marks, openFile);
const { stage } = viewer;
const fields = byId("query").elements;
let loaded = { files: [], missing: 0 };
let lastSettings = null;

function showMarks() {
  const count = marks.pending().length;
  byId("pending").textContent = count ? ` (${whole(count)})` : "";
  grid.draw();
  viewer.showFacts();
}

/** `keep` stays the current file, if it is still shown. */
function showFiles(keep) {
  const [files, all] = [query.run(), loaded.files.length];
  grid.show(files, keep ? files.indexOf(keep) : 0);
  byId("count").textContent = (files.length < all ? `${whole(files.length)} of ` : "") + counted(all, "file")
    + (sheet.parts.length > 1 ? ` in this part, and ${whole(filesIn(sheet.parts.flat()))} in all` : "");
}

async function showPart() {
  const part = fields.part.selectedIndex;
  byId("count").textContent = "Loading…";
  const result = await loadPart(Math.max(0, part));
  if (part !== fields.part.selectedIndex) return;
  loaded = result;
  showFault(loaded.missing
    ? `${sheet.folders.index} lacks ${counted(loaded.missing, "file")}. Reload this page, or run the job again.`
    : "");
  marks.settle(loaded.files);
  query.offer(loaded.files);
  const failed = query.flags.get("failed") ?? 0;
  Object.assign(byId("failures"), { textContent: `${whole(failed)} failed`, hidden: !failed });
  showFiles();
  showMarks();
}

function openFile() {
  if (grid.file) viewer.show(grid.file, grid.index, grid.files.length);
}

function move(step) {
  const { index } = grid;
  grid.select(index + step);
  if (viewer.dialog.open && grid.index !== index) openFile();
}

/** Up or down, in the same column. */
function moveRows(step) {
  const { index, columns, files } = grid;
  const row = clamp(Math.floor((index + step) / columns), 0, Math.ceil(files.length / columns) - 1);
  grid.select(row * columns + (index % columns));
}

function mark(settings, all = false) {
  if (!grid.file || !settings) return;
  marks.set(all ? grid.files : [grid.file], (lastSettings = settings));
  say(`Marked ${all ? counted(grid.files.length, "file") : grid.file.name}: ${settingsLabel(settings)}`);
}

function narrow(name, value) {
  query.choose(name, value);
  showFiles(grid.file);
}

const ACTIONS = {
  open: openFile,
  close: () => topDialog().close(),
  help: () => byId("help").showModal(),
  search: () => fields.search.select(),
  folder: () => grid.file && narrow("folder", grid.file.folder),
  failures() {
    query.reset();
    narrow("flag", "failed");
  },
  reset() {
    query.reset();
    showFiles(grid.file);
  },

  redo() {
    const { file, files } = grid;
    if (file) askForSettings(file, marks.waiting(file)?.settings ?? file.traits.overrides, files.length, mark);
  },
  leave: () => mark(LEAVE),
  own: () => mark(JOBS_OWN),
  again: () => mark(lastSettings),
  unmark() {
    if (!grid.file) return;
    marks.remove(grid.file);
    say(`Unmarked ${grid.file.name}`);
  },
  save() {
    const ids = sheet.parts.length > 1 || loaded.missing ? null : new Set(loaded.files.map((file) => file.id));
    saveOverrides(marks, (id) => !ids || ids.has(id));
  },
  copy: copyCommand,
  clear() {
    if (!confirm(`Clear ${counted(marks.size, "mark")}? Corrections that a run has applied stay in force.`)) return;
    marks.clear();
    byId("saved").close();
  },

  previous: () => move(-1),
  next: () => move(1),
  ...Object.fromEntries(Object.keys(VIEWS).map((view) => [view, () => viewer.setView(view)])),
  flip: () => viewer.setView(stage.view === "before" ? "after" : "before"),
  zoom: () => stage.toggleZoom(),
  larger: () => stage.stepZoom(1),
  smaller: () => stage.stepZoom(-1),
};

const COMMON_KEYS = {
  r: ACTIONS.redo, l: ACTIONS.leave, j: ACTIONS.own, ".": ACTIONS.again, u: ACTIONS.unmark,
  s: ACTIONS.save, "?": ACTIONS.help,
  ArrowLeft: ACTIONS.previous, ArrowRight: ACTIONS.next, Home: () => move(-Infinity), End: () => move(Infinity),
};
const GRID_KEYS = {
  ...COMMON_KEYS,
  ArrowUp: () => moveRows(-grid.columns), ArrowDown: () => moveRows(grid.columns),
  PageUp: () => moveRows(-grid.pageful), PageDown: () => moveRows(grid.pageful),
  Enter: ACTIONS.open, " ": ACTIONS.open, "/": ACTIONS.search, f: ACTIONS.folder, x: ACTIONS.reset,
};
const VIEWER_KEYS = {
  ...COMMON_KEYS,
  PageUp: ACTIONS.previous, PageDown: ACTIONS.next,
  w: ACTIONS.wipe, p: ACTIONS.pair, b: ACTIONS.before, a: ACTIONS.after, d: ACTIONS.difference, m: ACTIONS.mask,
  " ": ACTIONS.flip, z: ACTIONS.zoom, "+": ACTIONS.larger, "=": ACTIONS.larger, "-": ACTIONS.smaller,
  "[": () => stage.moveBorder(stage.border - 0.05), "]": () => stage.moveBorder(stage.border + 0.05),
  "Shift+ArrowLeft": () => stage.pan(-0.25, 0), "Shift+ArrowRight": () => stage.pan(0.25, 0),
  "Shift+ArrowUp": () => stage.pan(0, -0.25), "Shift+ArrowDown": () => stage.pan(0, 0.25),
};

const topDialog = () => [...document.querySelectorAll("dialog[open]")].at(-1);
const focusPictures = () => byId(viewer.dialog.open ? "stage" : "grid").focus();

addEventListener("keydown", (event) => {
  const { key, target } = event;
  const dialog = topDialog();
  // Many keyboards type [ and ] with AltGr, which Windows reports as Ctrl and Alt, or with a Mac's Option.
  const shortcut = (event.ctrlKey || event.metaKey || event.altKey) && !(event.altKey && "[]".includes(key));
  if (shortcut || event.isComposing || (dialog && dialog !== viewer.dialog)) return;
  if (target.matches("input, select")) {
    if (target !== fields.search ? key !== "Escape" : !["Enter", "ArrowDown", "Escape"].includes(key)) return;
    event.preventDefault();
    return focusPictures();
  }
  if (target.matches("button, a") && (key === "Enter" || key === " ")) return;
  const keys = dialog ? VIEWER_KEYS : GRID_KEYS;
  const action = (event.shiftKey && keys[`Shift+${key}`]) || keys[key.length === 1 ? key.toLowerCase() : key];
  if (!action) return;
  event.preventDefault();
  focusPictures();
  action();
});

addEventListener("click", ({ target, detail }) => {
  const button = target.closest("[data-do]");
  if (!button) return;
  // After a click of the mouse, Space and Enter should act on the pictures, and not press that button again.
  if (detail && button.closest(".bar")) focusPictures();
  ACTIONS[button.dataset.do]();
});

byId("query").addEventListener("input", ({ target }) => (target === fields.part ? showPart() : showFiles()));
byId("query").addEventListener("submit", (event) => event.preventDefault());
fields.part.append(...sheet.parts.map(([{ first }], number) => new Option(`${number + 1}: from ${first}`)));
fields.part.parentNode.hidden = sheet.parts.length < 2;
showPart();
