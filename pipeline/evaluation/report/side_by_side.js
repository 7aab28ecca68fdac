// All panes of a picture show the same place. Drag one, or give it the focus and use the arrow keys.
for (const section of document.querySelectorAll("section")) {
  const panes = [...section.querySelectorAll(".pane")];
  let centre = [Number(section.dataset.x), Number(section.dataset.y)];
  let leader = null;

  const show = () => {
    for (const pane of panes.filter((each) => each !== leader)) {
      pane.scrollTo(centre[0] * pane.scrollWidth - pane.clientWidth / 2, centre[1] * pane.scrollHeight - pane.clientHeight / 2);
    }
  };

  for (const pane of panes) {
    for (const event of ["pointerenter", "pointerdown", "keydown"]) pane.addEventListener(event, () => (leader = pane));
    pane.addEventListener("scroll", () => {
      if (pane !== leader || document.getElementById("whole").checked) return;
      centre = [(pane.scrollLeft + pane.clientWidth / 2) / pane.scrollWidth, (pane.scrollTop + pane.clientHeight / 2) / pane.scrollHeight];
      show();
    });
    pane.addEventListener("pointermove", (event) => {
      if (event.buttons && event.pointerType === "mouse") pane.scrollBy(-event.movementX, -event.movementY);
    });
  }
  document.getElementById("whole").addEventListener("change", () => {
    leader = null;
    show();
  });
  show();
}
