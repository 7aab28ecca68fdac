// The filters, the search and the order.

const MOST_FOLDERS = 2000;
/** Values in the menus, which no flag or repair is called. */
const [ANY, NONE, LEFT_OUT] = [" any", " none", " left out"];

/** What each order sorts by, smallest first. Files that have no such number come last. */
const ORDERS = {
  most: (file) => (file.changed === null ? null : -file.changed),
  least: (file) => file.changed,
  noise: (file) => (file.noise === null ? null : -file.noise),
};

/** Without case and accents, which file systems store in different ways. */
function folded(text) {
  return (/[^ -~]/.test(text) ? text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "") : text).toLowerCase();
}

const flagsOf = ({ flags, leftOut }) => [flags.length ? ANY : NONE, ...flags, ...(leftOut.length ? [LEFT_OUT] : [])];
const repairsOf = ({ repairs, flags }) => (repairs.length || flags.includes("failed") ? repairs : [NONE]);

function tally(counts, keysOf) {
  const totals = new Map();
  for (const [item, count] of counts) for (const key of keysOf(item)) totals.set(key, (totals.get(key) ?? 0) + count);
  return totals;
}

function countsOf(files, property) {
  const counts = new Map();
  for (const file of files) counts.set(file[property], (counts.get(file[property]) ?? 0) + 1);
  return counts;
}

function foldersDownTo(folder) {
  return Array.from(folder.matchAll(/\//g), ({ index }) => folder.slice(0, index + 1));
}

class Query {
  #form = byId("query");
  #fields = this.#form.elements;
  #files = [];
  #traits = new Map();
  #orders = new Map();

  constructor(marks) {
    this.marks = marks;
  }

  /** Take a part's files, and offer what occurs among them. */
  offer(files) {
    this.#files = files;
    this.#orders = new Map([["path", files]]);
    this.#traits = countsOf(files, "traits");
    this.flags = tally(this.#traits, flagsOf);
    this.#fill("flag", this.flags, new Map([[ANY, "Any flag"], [NONE, "No flag"], [LEFT_OUT, "Something left out"]]));
    this.#fill("repair", tally(this.#traits, repairsOf), new Map([[NONE, "No repair"]]));
    this.#offerFolders(tally(countsOf(files, "folder"), foldersDownTo));
  }

  choose(name, value) {
    const menu = this.#fields[name];
    if (![...menu.options].some((option) => option.value === value)) menu.add(new Option(value, value), 1);
    menu.value = value;
  }

  reset() {
    for (const name of ["search", "folder", "flag", "repair", "mark"]) this.#fields[name].value = "";
  }

  /** The files to show, in order. */
  run() {
    const [search, folder, flag, repair, mark] = ["search", "folder", "flag", "repair", "mark"].map((name) => {
      this.#fields[name].classList.toggle("narrowing", this.#fields[name].value !== "");
      return this.#fields[name].value;
    });
    const words = folded(search).split(/\s+/).filter(Boolean);
    const traits = new Set([...this.#traits.keys()].filter((each) => (
      (!flag || flagsOf(each).includes(flag)) && (!repair || repairsOf(each).includes(repair))
    )));
    const hasMark = {
      "": () => true,
      pending: (file) => this.marks.waiting(file),
      unmarked: (file) => !this.marks.of(file),
      done: (file) => this.marks.of(file)?.done,
      corrected: (file) => file.traits.overrides.length,
    }[mark];
    const found = (file) => {
      file.searched ??= folded(file.error ? `${file.id} ${file.error}` : file.id);
      return words.every((word) => file.searched.includes(word));
    };
    return this.#ordered(this.#fields.sort.value).filter((file) => (
      traits.has(file.traits) && (!folder || file.id.startsWith(folder))
      && hasMark(file) && (!words.length || found(file))
    ));
  }

  #ordered(order) {
    if (!this.#orders.has(order)) {
      const keys = new Float64Array(this.#files.map((file) => ORDERS[order](file) ?? Number.MAX_VALUE));
      const places = Uint32Array.from(keys.keys()).sort((one, other) => keys[one] - keys[other] || one - other);
      this.#orders.set(order, Array.from(places, (place) => this.#files[place]));
    }
    return this.#orders.get(order);
  }

  #fill(name, counts, labels = new Map()) {
    const menu = this.#fields[name];
    const chosen = menu.value;
    const option = (key) => new Option(`${labels.get(key) ?? key} (${whole(counts.get(key))})`, key);
    menu.replaceChildren(new Option("All", ""), ...[...counts.keys()].sort().map(option));
    this.choose(name, chosen);
  }

  /** A menu of very many is slow and of no use, so the deepest folders give way. */
  #offerFolders(counts) {
    const byDepth = [];
    for (const entry of counts) (byDepth[entry[0].split("/").length - 2] ??= []).push(entry);
    let offered = (byDepth.shift() ?? []).slice(0, MOST_FOLDERS);
    while (byDepth.length && offered.length + byDepth[0].length <= MOST_FOLDERS) offered.push(...byDepth.shift());
    this.#fill("folder", new Map(offered));
    if (offered.length < counts.size) {
      const note = new Option(`${counted(counts.size - offered.length, "more folder")}: search, or press F on a file`);
      this.#fields.folder.add(Object.assign(note, { disabled: true }));
    }
  }
}
