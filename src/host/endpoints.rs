//! A group of replicas, and the choice between them.

use std::{
    error::Error,
    fmt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use http::Uri;

use super::{
    budget::Budget,
    gate::Ticket,
    key::{Key, Origin},
    report::{Change, Report},
    table::lock,
};
use crate::time::Time;

/// A trial waits this long for a request that can be repeated, before it takes any other.
const WAIT_FOR_REPEATABLE: Duration = Duration::from_secs(3);

/// A group of replicas, any of which can answer a request. See
/// [`RetryLayer::endpoints`](crate::RetryLayer::endpoints).
///
/// A request that is addressed to a member, or has no host, may go to any member. Any other request
/// is left alone. A clone shares the group.
///
/// ```
/// use tower_http_retry::{Endpoints, RetryLayer};
///
/// let replicas = Endpoints::balanced(["http://a:8080", "http://b:8080"])?;
/// let layer = RetryLayer::default().endpoints(replicas.clone());
/// replicas.replace(["http://a:8080", "http://c:8080"])?;
/// # Ok::<_, tower_http_retry::InvalidEndpoints>(())
/// ```
#[derive(Clone)]
pub struct Endpoints {
    group: Arc<Mutex<Group>>,
    balanced: bool,
    /// To the budget, the throttle and the breaker, the whole group is one host with this key.
    pub(crate) key: Key,
}

#[derive(Default)]
struct Group {
    members: Vec<Arc<Member>>,
    name: Arc<str>,
    /// Where the search for a member starts, so that equals take turns.
    turn: usize,
    last_repeatable: Time,
}

struct Member {
    uri: Uri,
    key: Key,
    name: Arc<str>,
    in_flight: AtomicU32,
    on_trial: AtomicBool,
}

/// What is known of a member, best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Standing {
    Well,
    FailedLately,
    Aside { next_trial: Time },
}

/// What a call wants of a member.
pub(crate) struct Choice<'a> {
    pub(crate) tried: &'a [Key],
    /// The member to stay with, while it is healthy.
    pub(crate) stay: Option<Key>,
    /// If the attempt fails, the call can make another.
    pub(crate) repeatable: bool,
}

/// One attempt's place at a member.
pub(crate) struct Lease {
    member: Arc<Member>,
    is_trial: bool,
}

impl Endpoints {
    /// Each attempt goes to the healthy member with the fewest attempts in flight.
    pub fn balanced<U: TryInto<Uri>>(
        uris: impl IntoIterator<Item = U>,
    ) -> Result<Self, InvalidEndpoints> {
        Ok(Self { balanced: true, ..Self::in_order(uris)? })
    }

    /// Each attempt goes to the first healthy member.
    pub fn in_order<U: TryInto<Uri>>(
        uris: impl IntoIterator<Item = U>,
    ) -> Result<Self, InvalidEndpoints> {
        let endpoints = Self { group: Arc::default(), balanced: false, key: Key::unique() };
        endpoints.replace(uris).map(|()| endpoints)
    }

    /// Replaces the members, for every clone. Attempts in flight finish where they are, and members
    /// that stay keep their state. On an error nothing changes.
    pub fn replace<U: TryInto<Uri>>(
        &self,
        uris: impl IntoIterator<Item = U>,
    ) -> Result<(), InvalidEndpoints> {
        let mut members: Vec<Arc<Member>> = Vec::new();
        for (index, uri) in uris.into_iter().enumerate() {
            let invalid = |why| InvalidEndpoints(format!("endpoint {} {why}", index + 1));
            let member = Member::new(uri.try_into().map_err(|_| invalid("is not a URI"))?);
            let member = member.map_err(invalid)?;
            if members.iter().all(|other| other.key != member.key) {
                members.push(Arc::new(member));
            }
        }
        if members.is_empty() {
            return Err(InvalidEndpoints("the list of endpoints is empty".into()));
        }
        let mut group = lock(&self.group);
        let known = |new: &Member| group.members.iter().find(|old| old.key == new.key).cloned();
        group.members = members.into_iter().map(|new| known(&new).unwrap_or(new)).collect();
        group.name =
            group.members.iter().map(|member| &*member.name).collect::<Vec<_>>().join(",").into();
        Ok(())
    }

    /// Whether a request for `host` belongs to the group.
    pub(crate) fn covers(&self, host: Option<Key>) -> bool {
        host.is_none_or(|host| lock(&self.group).members.iter().any(|member| member.key == host))
    }

    pub(crate) fn name(&self) -> Arc<str> {
        lock(&self.group).name.clone()
    }

    /// The standing of the best member that is not among those `tried`, and not aside.
    pub(crate) fn best_untried(
        &self,
        budget: &Budget,
        tried: &[Key],
        now: Time,
    ) -> Option<Standing> {
        let group = lock(&self.group);
        let untried = group.members.iter().filter(|member| !tried.contains(&member.key));
        untried
            .map(|member| member.standing(budget, now))
            .filter(|standing| !standing.is_aside())
            .min()
    }

    pub(crate) fn choose(&self, budget: &Budget, choice: &Choice<'_>, now: Time) -> Lease {
        let group = &mut *lock(&self.group);
        if choice.repeatable {
            group.last_repeatable = now;
        }
        let (members, len) = (&group.members, group.members.len());
        let (mut best, mut trial) = (None, None);
        for index in (0..len).map(|n| (group.turn + n) % len) {
            let (member, standing) = (&members[index], members[index].standing(budget, now));
            let tried = choice.tried.iter().filter(|&&key| key == member.key).count();
            if let Standing::Aside { next_trial } = standing {
                let due = match choice.repeatable {
                    true => next_trial,
                    false => next_trial.max(group.last_repeatable) + WAIT_FOR_REPEATABLE,
                };
                if now >= due && tried == 0 && !member.on_trial.load(Relaxed) {
                    trial = Some(index);
                }
            }
            let in_order = !self.balanced && !standing.is_aside();
            let load = if in_order { index } else { member.in_flight.load(Relaxed) as usize };
            let moves = choice.stay.is_some_and(|key| key != member.key);
            // A call that is failing over wants a member that will not fail it again.
            let doubtful = !choice.tried.is_empty() && self.balanced && standing != Standing::Well;
            let score = (standing.is_aside(), moves, tried, doubtful, load);
            if best.is_none_or(|(best, _)| score < best) {
                best = Some((score, index));
            }
        }
        let ((_, _, tried, ..), best) = best.expect("a group has a member");
        // A retry makes a trial only when it has nowhere new to go.
        let trial = trial.filter(|_| choice.tried.is_empty() || tried > 0 && choice.stay.is_none());
        let member = members[trial.unwrap_or(best)].clone();
        if trial.is_some() {
            member.on_trial.store(true, Relaxed);
            _ = budget
                .gates
                .health
                .update(member.key, now, |gate| gate.controller.breaker.trial(now));
        } else {
            group.turn = best + 1;
        }
        member.in_flight.fetch_add(1, Relaxed);
        Lease { member, is_trial: trial.is_some() }
    }
}

impl Member {
    fn new(uri: Uri) -> Result<Self, &'static str> {
        let (Some(_), Some(authority), Some(origin)) =
            (uri.scheme(), uri.authority(), Origin::of_uri(&uri))
        else {
            return Err("needs a scheme and a host, as in http://host:8080");
        };
        let port = authority.as_str().strip_prefix(authority.host()).unwrap_or("");
        match () {
            () if authority.as_str().contains('@') => Err("must not have userinfo"),
            () if authority.host().is_empty() => Err("has no host"),
            () if !port.is_empty() && uri.port().is_none() => Err("has a bad port"),
            () if uri.path() != "/" => Err("must not have a path"),
            () if uri.query().is_some() => Err("must not have a query"),
            () => Ok(Self {
                key: origin.key(),
                name: origin.name(),
                uri,
                in_flight: AtomicU32::new(0),
                on_trial: AtomicBool::new(false),
            }),
        }
    }

    fn standing(&self, budget: &Budget, now: Time) -> Standing {
        if !budget.gates.health.may_hold(self.key) {
            return Standing::Well;
        }
        budget.gates.health.update(self.key, now, |gate| match gate.controller.breaker.opened {
            Some(_) => Standing::Aside { next_trial: gate.controller.breaker.next_trial() },
            None if gate.controller.failed_lately() => Standing::FailedLately,
            None => Standing::Well,
        })
    }
}

impl Standing {
    fn is_aside(self) -> bool {
        matches!(self, Self::Aside { .. })
    }
}

impl Lease {
    pub(crate) fn key(&self) -> Key {
        self.member.key
    }

    pub(crate) fn name(&self) -> &Arc<str> {
        &self.member.name
    }

    /// Gives `uri` the member's scheme and authority.
    pub(crate) fn address(&self, uri: &mut Uri) {
        let mut parts = self.member.uri.clone().into_parts();
        parts.path_and_query = uri.path_and_query().cloned().or(parts.path_and_query);
        *uri = Uri::from_parts(parts).expect("it has a scheme, an authority and a path");
    }

    /// Tells the member's breaker how the attempt went.
    pub(crate) fn report(&self, budget: &Budget, report: &Report, now: Time) -> Option<Change> {
        let health = &budget.gates.health;
        (report.failure.is_some() || health.may_hold(self.key())).then_some(())?;
        Ticket::new(self.key()).report(health, false, Some(self.name()), now, |health, _, crowd| {
            health.hear(report, None, crowd, true, now)
        })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.member.in_flight.fetch_sub(1, Relaxed);
        if self.is_trial {
            self.member.on_trial.store(false, Relaxed);
        }
    }
}

impl fmt::Debug for Endpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoints").field(&self.name()).finish()
    }
}

/// A list of endpoints that cannot be used. Its message names the entry by its position.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InvalidEndpoints(String);

impl fmt::Display for InvalidEndpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for InvalidEndpoints {}
