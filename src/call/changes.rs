//! Makes it known when the state of a host or a member changes.

use super::{config::Config, logs, meters};
use crate::{
    host::{Change, Key, Member, Report},
    time::Time,
};

pub(super) fn tell_member(config: &Config, member: &Member, report: &Report, now: Time) {
    let change = config.gates().report_to_member(member, report, now);
    announce(config, member.key, Some(&member.name), change);
}

pub(super) fn announce(config: &Config, key: Key, name: Option<&str>, change: Option<Change>) {
    let Some(change) = change else { return };
    logs::host_changed(name, change);
    if (change == Change::PutAside || change == Change::Down && config.settings.circuit_breaker)
        && let Some(open) = meters::open_circuit(config, name)
    {
        config.gates().keep_while_down(key, change, open);
    }
}
