// Saving the marks as overrides.csv.

/** `rows` are [id, settings]. The mark at the start tells a spreadsheet that the file is UTF-8. */
function overridesCsv(rows) {
  const keys = [...new Set(rows.flatMap(([, settings]) => settings.map(([key]) => key)))];
  const cell = (text) => (/[\s",;]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text);
  // A spreadsheet would take these for a formula, or trim them.
  const asText = (path) => (/^[=+\-@'\s]/.test(path) ? `./${path}` : path);
  const lines = rows.map(([id, settings]) => {
    const values = new Map(settings);
    return [asText(id), ...keys.map((key) => values.get(key) ?? "")];
  });
  return "\ufeff" + [["path", ...keys], ...lines].map((line) => line.map(cell).join(",") + "\r\n").join("");
}

/** `known` tells whether an id is still in the output, since a run refuses a path that matches nothing. */
function saveOverrides(marks, known) {
  const pending = marks.pending();
  const rows = pending.filter(([id]) => known(id)).sort(([one], [other]) => (one < other ? -1 : 1));
  if (rows.length) {
    const href = URL.createObjectURL(new Blob([overridesCsv(rows)], { type: "text/csv" }));
    Object.assign(document.createElement("a"), { href, download: "overrides.csv" }).click();
  }
  const gone = pending.length - rows.length;
  byId("saved-title").textContent = rows.length ? `Saved ${counted(rows.length, "mark")}` : "Nothing to save";
  byId("saved-text").textContent = [
    gone ? `Left out, as no longer in this output: ${counted(gone, "marked file")}.` : "",
    rows.length
      ? "Your browser has put overrides.csv with its downloads, perhaps with a number in its name. "
        + "Give its path as overrides in this command, and then reload this page."
      : "No mark is waiting for a run. Mark a file with R, L or J.",
  ].join(" ");
  Object.assign(byId("command"), { textContent: sheet.command, hidden: !rows.length });
  Object.assign(byId("copy-command"), { textContent: "Copy the command", hidden: !rows.length });
  byId("clear").hidden = !marks.size;
  byId("saved").showModal();
}

async function copyCommand() {
  getSelection().selectAllChildren(byId("command"));
  const copied = await navigator.clipboard?.writeText(sheet.command).then(() => true, () => false);
  byId("copy-command").textContent = copied ? "Copied" : "Press Ctrl+C";
}
