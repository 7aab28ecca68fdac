// The dialog that asks for a file's other settings.

/** Throws an Error that says what to mend. Whether a key exists is checked by the run. */
function parseSettings({ strength, repair, other }) {
  const settings = [["strength", strength.trim().replace(",", ".")], ["repair", repair.trim()]];
  const word = /\s*([A-Za-z_][\w.]*)=(?:'([^']*)'|"([^"]*)"|([[{].*?[\]}]|[^\s"']+))(?=\s+[A-Za-z_][\w.]*=|\s*$)/y;
  for (let rest = other.trim(); rest; rest = rest.slice(word.lastIndex)) {
    word.lastIndex = 0;
    const found = word.exec(rest);
    if (!found) throw new Error(`“${rest.trim()}” is not key=value. Put a value that has spaces in quotes.`);
    settings.push([found[1], found[2] ?? found[3] ?? found[4]]);
  }
  const given = settings.filter(([, value]) => value.trim());
  const seen = new Set();
  for (const [key, value] of given) {
    if (key === "path") throw new Error("path is the column of file names, and not a setting.");
    if (seen.has(key)) throw new Error(`${key} is given twice. Give it once.`);
    if (key === "strength" && !/^(\d+\.?\d*|\.\d+)$/.test(value)) throw new Error("Strength is a number, 0 or more.");
    if (/^\s*[=+@-]/.test(value) && !Number.isFinite(Number(value))) {
      throw new Error(`A spreadsheet would take the value of ${key} for a formula. If it is a path, start it with ./`);
    }
    seen.add(key);
  }
  return given;
}

/** `onMark` gets the settings, and whether they are for all `shown` files. */
function askForSettings(file, settings, shown, onMark) {
  const form = byId("settings");
  const { strength, repair, other, all } = form.elements;
  // Left in its field, repair=none would undo whatever else is typed.
  const values = new Map(sameSettings(settings, LEAVE) ? [] : settings);
  strength.value = values.get("strength") ?? "";
  repair.value = values.get("repair") ?? "";
  other.value = settingsText(settings.filter(([key]) => key !== "strength" && key !== "repair"));
  all.checked = false;
  all.parentNode.hidden = shown < 2;
  byId("redo-all").textContent = `Mark all ${whole(shown)} files that the filters show`;
  byId("redo-path").textContent = file.id;
  byId("redo-fault").textContent = "";
  form.onsubmit = (event) => {
    event.preventDefault();
    let parsed;
    try {
      parsed = parseSettings({ strength: strength.value, repair: repair.value, other: other.value });
    } catch (error) {
      byId("redo-fault").textContent = error.message;
      return;
    }
    byId("redo").close();
    onMark(parsed, all.checked);
  };
  byId("redo").showModal();
  strength.select();
}
