// Builds the page. api/, document/ and generation/ hold state; editor/ and views/ render it.

import { Connection } from "./api/connection.js";
import { DocumentsClient } from "./api/documents-client.js";
import { OwnerToken } from "./api/owner-token.js";
import { DocumentStore } from "./document/document-store.js";
import { Editor } from "./editor/editor.js";
import { TokenHighlighter } from "./editor/token-highlights.js";
import { BaseInstaller } from "./generation/base-installer.js";
import { Direction } from "./generation/direction.js";
import { Ensemble } from "./generation/ensemble.js";
import { GenerationController } from "./generation/generation-controller.js";
import { PromptContext } from "./generation/prompt-context.js";
import { ReadAhead, bindReadAhead } from "./generation/read-ahead.js";
import { Settings } from "./generation/settings.js";
import { Suggester } from "./generation/suggester.js";
import { TokenScorer } from "./generation/token-scorer.js";
import { AlternativesCard } from "./views/alternatives-card.js";
import { bindBases } from "./views/bases.js";
import { bindCandidates } from "./views/candidates.js";
import { bindCommands } from "./views/commands.js";
import { bindDirection } from "./views/direction.js";
import { showDocuments } from "./views/documents.js";
import { getElement } from "./views/dom.js";
import { bindExports } from "./views/exports.js";
import { bindManuscriptFiles } from "./views/manuscript-files.js";
import { bindFieldHistory } from "./views/field-history.js";
import { HistoryTree } from "./views/history-tree.js";
import { bindPanels, bindTheme } from "./views/layout.js";
import { bindMixer } from "./views/mixer.js";
import { bindModelColors } from "./views/model-colors.js";
import { NewVoiceDialog } from "./views/new-voice-dialog.js";
import { showNotes } from "./views/notes.js";
import { bindOptionControls } from "./views/option-controls.js";
import { bindOutline } from "./views/outline.js";
import { bindRewriteButton } from "./views/rewrite-button.js";
import { bindStarters } from "./views/starters.js";
import { showStatus } from "./views/status.js";
import { showStorageStatus } from "./views/storage-status.js";
import { showTitle } from "./views/title.js";
import { bindApiKeyDialog } from "./views/unlock.js";

/**
 * @typedef {typeof services} Services
 * @typedef {typeof app} App
 */

getElement("load-error").remove();
const settings = new Settings();
bindTheme(settings);
bindModelColors(settings);

const token = new OwnerToken();
const connection = new Connection(token);
const ensemble = new Ensemble(connection, settings);
const installer = new BaseInstaller(connection, ensemble);
const store = new DocumentStore(new DocumentsClient(token));
const context = new PromptContext(store, ensemble);
const scorer = new TokenScorer(connection, store, ensemble, context);
const direction = new Direction(store, ensemble);
const readAhead = new ReadAhead(connection);
const services = { settings, connection, ensemble, store, context, direction, readAhead };
const controller = new GenerationController(services);
const suggester = new Suggester({ ...services, controller });
const app = { ...services, token, installer, scorer, controller, suggester };
bindMixer(app);
bindBases(app);
bindOptionControls(app);

// The editor is created after the saved document loads, so that no input is overwritten.
await store.start();
const editor = new Editor(app);
new TokenHighlighter(app, editor);
new HistoryTree(app);
new NewVoiceDialog(app, editor);
bindCommands(app, editor, new AlternativesCard(app, editor));
bindCandidates(app, editor);
bindDirection(app, editor);
bindReadAhead(app);
bindRewriteButton(app, editor);
bindStarters(app, editor);
bindOutline(app, editor);
bindFieldHistory(getElement("title", HTMLInputElement), store);
bindFieldHistory(getElement("notes-text", HTMLTextAreaElement), store);
showTitle(app);
showNotes(app);
showDocuments(app, editor);
showStatus(app);
showStorageStatus(app);
bindExports(app);
bindManuscriptFiles(app, editor);
bindPanels(editor);
editor.focusUnlessTouch();
bindApiKeyDialog(app, editor);
