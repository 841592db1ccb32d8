// Applies the chosen theme before the page is drawn. A module would run too late, and the page would flash.

document.documentElement.dataset.theme = localStorage.getItem("gpupool.theme") ?? "";
