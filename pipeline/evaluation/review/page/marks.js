// The reviewer's marks, which the browser keeps. Settings are lists of [key, value], both text.

const LEAVE = [["repair", "none"]];
const JOBS_OWN = [];
const PAGE_WRITTEN = document.lastModified;

const settingsText = (settings) => settings.map(([key, value]) => `${key}=${quoted(value)}`).join(" ");
const quoted = (value) => (/^[^\s"']*$/.test(value) ? value : value.includes("'") ? `"${value}"` : `'${value}'`);

function sameSettings(one, other) {
  const plain = (value) => (Number.isFinite(Number(value)) ? Number(value) : value.replace(/[\s[\]]/g, ""));
  const canonical = (settings) => JSON.stringify(settings.map(([key, value]) => `${key}=${plain(value)}`).sort());
  return canonical(one) === canonical(other);
}

function settingsLabel(settings) {
  if (!settings.length) return "the job's own settings";
  return sameSettings(settings, LEAVE) ? "leave as it was" : settingsText(settings);
}

class Marks {
  /** Browsers give all pages on disk one storage, so the key tells outputs apart. */
  #key = `scorepipe review ${location.pathname}`;
  #marks = new Map();
  #stored = true;

  constructor(onChange) {
    this.onChange = onChange;
    this.#read();
    addEventListener("storage", ({ key }) => {
      if (key !== this.#key && key !== null) return;
      this.#read();
      onChange();
    });
    addEventListener("beforeunload", (event) => this.#stored || event.preventDefault());
  }

  /** A mark is { settings, done }, with the page, the copy's version and the correction that it was made on. */
  of(file) {
    return this.#marks.get(file.id);
  }

  /** Its mark, unless a run has dealt with that. */
  waiting(file) {
    return this.of(file)?.done ? undefined : this.of(file);
  }

  get size() {
    return this.#marks.size;
  }

  /** [id, settings] of each mark that no run has applied yet. */
  pending() {
    return [...this.#marks].filter(([, mark]) => !mark.done).map(([id, mark]) => [id, mark.settings]);
  }

  set(files, settings) {
    for (const { id, version, traits } of files) {
      this.#marks.set(id, { settings, version, over: traits.overrides, page: PAGE_WRITTEN });
    }
    this.#write();
  }

  remove(file) {
    this.#marks.delete(file.id);
    this.#write();
  }

  clear() {
    this.#marks.clear();
    this.#write();
  }

  /** Note the marks that a run has dealt with. A copy that is new only because its original is has not been. */
  settle(files) {
    const dealtWith = ({ version, traits: { overrides } }, mark) => {
      const redone = version !== mark.version;
      const corrected = !sameSettings(overrides, mark.over);
      const rerun = redone || corrected || mark.page !== PAGE_WRITTEN;
      return sameSettings(overrides, mark.settings) ? rerun : redone && corrected;
    };
    const settled = files.filter((file) => this.waiting(file) && dealtWith(file, this.of(file)));
    for (const file of settled) this.of(file).done = true;
    if (settled.length) this.#write();
  }

  #read() {
    try {
      this.#marks = new Map(JSON.parse(localStorage.getItem(this.#key)));
    } catch {
      // Storage is turned off. The first mark says so.
    }
  }

  #write() {
    try {
      localStorage.setItem(this.#key, JSON.stringify([...this.#marks]));
      if (!this.#stored) showFault("");
      this.#stored = true;
    } catch {
      showFault("The browser's storage is full or turned off. Save overrides.csv before you close this page.");
      this.#stored = false;
    }
    this.onChange();
  }
}
