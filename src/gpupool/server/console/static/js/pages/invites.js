// The invites' page: those that nobody has used yet.

import { get, remove } from "../api.js";
import { confirm } from "../dialogs.js";
import { h } from "../dom.js";
import { live } from "../live.js";
import { badge, button, empty, header, primary, table, when } from "../widgets.js";
import { invite } from "./invite.js";

export function invitesPage(signal) {
  const inviteButton = () => primary("Invite a machine", () => invite().then(view.refresh));
  const withdraw = ({ worker_id: id }) =>
    confirm("Withdraw this invite?", "Its command stops working.", "Withdraw", () =>
      remove(`api/v1/workers/${id}`).then(view.refresh),
    );
  const columns = {
    "Machine's id": (each) => h("code", each.worker_id),
    "Joins as": (each) => badge(each.guest ? "guest" : "member"),
    Expires: (each) => when(each.expires_at),
    "": (each) => button("Withdraw", () => withdraw(each)),
  };
  const next = "Make one, and send its line to whoever owns the machine. They can take it back at any time.";
  const view = live(
    signal,
    () => get("api/v1/invites"),
    (invites) =>
      invites.length
        ? table(invites, columns, (each) => each.worker_id)
        : empty("invites", "No open invites", next, inviteButton()),
  );
  return [header("Invites", "Each joins one machine. Once used, it leaves this list.", inviteButton()), view];
}
