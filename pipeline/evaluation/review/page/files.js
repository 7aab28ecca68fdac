// The index of files that sheet.py wrote, and where each file's pictures lie.

const sheet = JSON.parse(byId("sheet").textContent);

class ArchiveFile {
  constructor(row, traits) {
    this.id = row[0];
    this.traits = traits[row[1]];
    this.changed = row[2];
    this.noise = row[3];
    this.version = row[4];
    this.copyPath = row[5];
    this.originalPath = row[6];
    this.width = row[7];
    this.height = row[8];
    this.error = row[9];
    this.key = row[10];
    this.frameWidth = row[11];
    this.frameHeight = row[12];
    this.originalWidth = row[13];
    this.originalHeight = row[14];
    this.folder = this.id.slice(0, this.id.lastIndexOf("/") + 1);
    this.searched = null;
  }

  get name() {
    return this.id.slice(this.folder.length);
  }

  get copyUrl() {
    return this.#url(this.copyPath, `${sheet.folders.copies}/`, "");
  }

  get originalUrl() {
    const { originals } = sheet.folders;
    return originals === null ? null : this.#url(this.originalPath, "", `${originals || "."}/`);
  }

  /** A picture that previews.py made, by the ending of its name. */
  previewUrl(ending) {
    return this.key ? this.fresh(`${sheet.folders.pictures}/${this.key.slice(0, 2)}/${this.key}${ending}`) : null;
  }

  /** A redone file keeps its paths, and the browser would show what it had cached of them. */
  fresh(url) {
    return url && this.version ? `${url}?${encodeURIComponent(this.version)}` : url;
  }

  #url(path, usualFolder, root) {
    if (path === null) return null;
    if (path.startsWith("./")) return root + path;
    return root + usualFolder + this.id.split("/").map(encodeURIComponent).join("/") + path;
  }
}

/** Each script of the index calls this. A page on disk may run scripts, but may not fetch data. */
function addFiles(json) {
  const [shared, rows] = JSON.parse(json);
  const traits = shared.map(([flags, repairs, leftOut, overrides, full, masked, gain, pages, account]) => (
    { flags, repairs, leftOut, overrides, full, masked, gain, pages, account }
  ));
  document.currentScript.files = rows.map((row) => new ArchiveFile(row, traits));
}

/** The files of one part, in the order of their paths, and how many of them could not be loaded. */
async function loadPart(number) {
  const chunks = sheet.parts[number] ?? [];
  const load = (chunk) => new Promise((resolve) => {
    const script = document.createElement("script");
    script.onload = script.onerror = () => {
      resolve(script.files ?? []);
      script.remove();
    };
    script.src = `${sheet.folders.index}/${chunk.name}`;
    document.head.append(script);
  });
  const files = [].concat(...(await Promise.all(chunks.map(load))));
  return { files, missing: filesIn(chunks) - files.length };
}

const filesIn = (chunks) => chunks.reduce((sum, chunk) => sum + chunk.files, 0);
