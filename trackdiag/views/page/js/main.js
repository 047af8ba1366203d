// Shows the page that the URL asks for, and keeps it up to date.

const main = document.querySelector("main");
const problem = Object.assign(document.querySelector(".problem"), { hidden: true });
const scrolled = new Map();
const last = { width: String(innerWidth) };
let page, showing, shownRun;

async function show() {
  const turn = (showing = {});
  delete document.body.dataset.drawn;
  choice = readChoice();
  document.documentElement.style.colorScheme = ["light", "dark"].includes(choice.theme) ? choice.theme : "";
  try {
    const overview = await part("overview", { isWhole: true });
    if (turn !== showing) return;
    if (!overview) throw new Error(`this page holds no run named ${choice.run}`);
    if (overview.go_to) return choose({ run: overview.go_to }, true);
    const Kind = overview.kind === "run" ? RunPage : ComparisonPage;
    const [isAnother, isFirst, top] = [choice.run !== shownRun, !page, scrollY];
    if (isAnother) scrolled.set(shownRun, top);
    shownRun = choice.run;
    const isNew = changed(last, "shape", [choice.run, overview.kind, Kind.shapeOf(overview)]);
    if (isNew) {
      page?.figures.forEach((figure) => figure.plot?.view.finalize());
      tip.hidden = true;
      main.replaceChildren();
      page = new Kind(main, overview);
    }
    page.overview = overview;
    const target = changed(page, "target", choice.chart) && choice.chart;
    const opensDetail =
      changed(page, "hasDetail", choice.open.includes(DETAIL) && Boolean(choice.layer)) && choice.layer && !isNew;
    await page.show();
    if (turn !== showing) return;
    if (target) page.figureOf(target)?.element.scrollIntoView({ block: "center" });
    else if (opensDetail) page.tensors?.comeIntoView();
    else if (isNew && !isFirst) scrollTo(0, isAnother ? (scrolled.get(choice.run) ?? 0) : top);
    problem.hidden = true;
  } catch (error) {
    Object.assign(problem, { hidden: false, textContent: `The page could not be shown: ${error.message}` });
  }
  document.body.dataset.drawn = "true";
}

document.querySelector("header button").onclick = () => {
  const isDark = choice.theme ? choice.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  choose({ theme: isDark ? "light" : "dark" }, true);
};
addEventListener("hashchange", show);
let resizing;
addEventListener("resize", () => {
  if (!changed(last, "width", innerWidth)) return;
  clearTimeout(resizing);
  resizing = setTimeout(show, 150);
});

show().then(async () => {
  if (isLive)
    follow(
      show,
      () => !problem.hidden,
      (text) => (document.querySelector("header [role=status]").textContent = text),
    );
  // So that the first click on the map need not wait for these.
  for (const kind of page?.tensors ? Object.keys(page.overview.tensor_charts) : []) {
    await new Promise((resume) => setTimeout(resume));
    await compiled(kind).catch(() => null);
  }
});
