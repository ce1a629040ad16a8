// Moves the before-and-after sliders, filters the cards, and builds each checklist's command. A notebook runs it once
// for each output, so it declares nothing globally.
{
  const updateCommand = (checklist) => {
    const ids = [...checklist.querySelectorAll("input:checked")].map((checkbox) => checkbox.value);
    const command = checklist.querySelector(".cfx-command");
    command.textContent = ids.length ? `${checklist.dataset.prefix} '${checklist.dataset.key}=[${ids.join(",")}]'` : "";
    command.hidden = !ids.length;
    checklist.querySelector(".cfx-prompt").hidden = ids.length > 0;
    checklist.querySelector(".cfx-fallback")?.remove();
  };

  const filterCards = (filters) => {
    const chosen = [...filters.querySelectorAll("select")].filter((select) => select.value);
    const cards = [...filters.parentElement.querySelectorAll(".cfx-card")];
    for (const card of cards) card.hidden = chosen.some((select) => card.dataset[select.name] !== select.value);
    filters.querySelector("output").value = cards.filter((card) => !card.hidden).length;
  };

  document.querySelectorAll(".cfx-checklist").forEach(updateCommand);
  document.addEventListener("input", (event) => {
    const [target] = event.composedPath(); // some notebooks put their outputs in a shadow root
    const slider = target.closest(".cfx-slider");
    if (slider) slider.querySelector(".cfx-compare").style.setProperty("--split", `${target.value}%`);
    const filters = target.closest(".cfx-filters");
    if (filters) filterCards(filters);
    const checklist = target.closest(".cfx-checklist");
    if (checklist) updateCommand(checklist);
  });
}
