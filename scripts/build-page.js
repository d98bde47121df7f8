// Bundles static/main.js and its npm dependencies into static/dist/. Runs `npm ci` first if
// node_modules is missing or older than package-lock.json.

import { execSync } from "node:child_process";
import fs from "node:fs";
import path from "node:path";

process.chdir(path.join(import.meta.dirname, ".."));

const getModifiedTime = (file) => fs.statSync(file, { throwIfNoEntry: false })?.mtimeMs ?? 0;

/** Format the licence of each npm package in `inputPaths` as one comment. */
function formatLicenses(inputPaths) {
  const directories = inputPaths.flatMap(
    (file) => file.match(/^node_modules\/(@.+?\/)?[^/]+/)?.[0] ?? [],
  );
  const licenses = [...new Set(directories)].map((directory) => {
    const file = fs.readdirSync(directory).find((name) => /^licen[cs]e/i.test(name));
    return `${directory}\n\n${fs.readFileSync(path.join(directory, file), "utf8")}`;
  });
  return licenses.length ? `/*! Bundled packages\n\n${licenses.join("\n")}*/\n` : "";
}

/** Replace `file` atomically, since a running server may be sending it. */
function writeAtomically(file, contents) {
  fs.mkdirSync(path.dirname(file), { recursive: true });
  const temporaryFile = `${file}.${process.pid}`;
  fs.writeFileSync(temporaryFile, contents);
  fs.renameSync(temporaryFile, file);
}

if (getModifiedTime("node_modules/.package-lock.json") < getModifiedTime("package-lock.json")) {
  execSync("npm ci --include=dev --no-audit --no-fund --loglevel=error", { stdio: "inherit" });
}

const esbuild = await import("esbuild");
const { outputFiles, metafile } = await esbuild.build({
  // Modules resolve the server's root as "../../" from import.meta.url, so the output directory
  // must be as deep as static/api/.
  entryPoints: ["static/main.js", "static/api/socket-worker.js"],
  entryNames: "[name]",
  outdir: "static/dist",
  format: "esm",
  bundle: true,
  // Identifiers are kept, so that stack traces are readable without a source map.
  minifySyntax: true,
  minifyWhitespace: true,
  metafile: true,
  write: false,
});
for (const [file, { inputs }] of Object.entries(metafile.outputs)) {
  const { text } = outputFiles.find((output) => output.path === path.resolve(file));
  writeAtomically(file, text + formatLicenses(Object.keys(inputs)));
}
