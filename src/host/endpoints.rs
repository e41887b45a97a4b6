//! A group of members, and the choice between them.

use std::{
    error::Error,
    fmt,
    ops::Deref,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
};

use super::{
    breaker::TRIAL_EVERY,
    budget::Gates,
    endpoint::{Endpoint, Member, has_dot_segment, is_under},
    key::Key,
    standing::Standing,
    table::lock,
};
use crate::time::Time;

/// A group of replicas, providers, keys or mirrors, any of which can answer a request. See
/// [`RetryLayer::endpoints`](crate::RetryLayer::endpoints).
///
/// Each member is a URL or an [`Endpoint`]. A request that is addressed to a member, or has no host,
/// may go to any member. Any other request is left alone. A clone shares the group.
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
    /// To the budget and the breaker, the whole group is one host with this key.
    pub(crate) key: Key,
}

#[derive(Default)]
struct Group {
    members: Vec<Arc<Member>>,
    /// The origins and prefixes that it was built with, which callers go on naming.
    founders: Vec<(Key, Box<str>)>,
    name: Arc<str>,
    /// Where the search for a member starts, so that equals take turns.
    turn: usize,
    last_repeatable: Time,
}

/// What a call wants of a member.
pub(crate) struct Choice<'a> {
    pub(crate) tried: &'a [Key],
    /// The [place](Member::place) to stay at, while it is healthy.
    pub(crate) stay: Option<u64>,
    /// If the attempt fails, the call can make another.
    pub(crate) repeatable: bool,
    /// When a member's rate limit has room for the call, unless the call cannot use that member.
    pub(crate) free_at: &'a dyn Fn(&Member) -> Option<Time>,
}

/// One attempt's place at a member.
pub(crate) struct Lease(Arc<Member>);

impl Endpoints {
    /// Each attempt goes to the healthy member with the fewest attempts in flight.
    pub fn balanced<E: Into<Endpoint>>(
        endpoints: impl IntoIterator<Item = E>,
    ) -> Result<Self, InvalidEndpoints> {
        Ok(Self { balanced: true, ..Self::in_order(endpoints)? })
    }

    /// Each attempt goes to the first healthy member.
    pub fn in_order<E: Into<Endpoint>>(
        endpoints: impl IntoIterator<Item = E>,
    ) -> Result<Self, InvalidEndpoints> {
        let group = Self { group: Arc::default(), balanced: false, key: Key::unique() };
        group.replace(endpoints).map(|()| group)
    }

    /// Replaces the members, for every clone. Attempts in flight finish where they are, and members
    /// that stay keep their state. Requests that are addressed to the group's first members still
    /// belong to it. On an error nothing changes.
    pub fn replace<E: Into<Endpoint>>(
        &self,
        endpoints: impl IntoIterator<Item = E>,
    ) -> Result<(), InvalidEndpoints> {
        let mut members: Vec<Arc<Member>> = Vec::new();
        for (index, endpoint) in endpoints.into_iter().enumerate() {
            let invalid = |why| InvalidEndpoints(format!("endpoint {} {why}", index + 1));
            let member = Member::new(endpoint.into()).map_err(invalid)?;
            if members.iter().all(|other| other.key != member.key) {
                members.push(Arc::new(member));
            }
        }
        if members.is_empty() {
            return Err(InvalidEndpoints("the list of endpoints is empty".into()));
        }
        let mut group = lock(&self.group);
        if group.members.is_empty() {
            group.founders =
                members.iter().map(|member| (member.origin, member.prefix.clone())).collect();
        }
        let known = |new: &Member| group.members.iter().find(|old| old.key == new.key).cloned();
        group.members = members.into_iter().map(|new| known(&new).unwrap_or(new)).collect();
        group.name =
            group.members.iter().map(|member| &*member.name).collect::<Vec<_>>().join(",").into();
        Ok(())
    }

    /// If a request for `path` at `origin` belongs to the group, the length of its prefix.
    pub(crate) fn locate(&self, origin: Option<Key>, path: &[u8]) -> Option<usize> {
        let group = lock(&self.group);
        let members = group.members.iter().map(|member| (member.origin, &*member.prefix));
        let known =
            members.chain(group.founders.iter().map(|(origin, prefix)| (*origin, &**prefix)));
        if known.clone().any(|(_, prefix)| !prefix.is_empty())
            && (path == b"*" || has_dot_segment(path))
        {
            return None;
        }
        let Some(origin) = origin else { return Some(0) };
        known
            .filter(|&(at, prefix)| at == origin && is_under(path, prefix))
            .map(|(_, prefix)| prefix.len())
            .max()
    }

    /// Whether a member at `origin` has headers of its own.
    pub(crate) fn has_headers_at(&self, origin: Key) -> bool {
        lock(&self.group)
            .members
            .iter()
            .any(|member| member.origin == origin && member.has_headers())
    }

    pub(crate) fn name(&self) -> Arc<str> {
        lock(&self.group).name.clone()
    }

    /// The least that `measure` gives for a member that is not aside.
    pub(crate) fn least<T: Ord>(
        &self,
        gates: &Gates,
        now: Time,
        measure: impl Fn(&Member, Standing) -> Option<T>,
    ) -> Option<T> {
        let members = lock(&self.group).members.clone();
        let standings = members.iter().map(|member| (member, gates.standing(member, false, now)));
        standings
            .filter(|(_, standing)| !standing.is_aside())
            .filter_map(|(member, standing)| measure(member, standing))
            .min()
    }

    pub(crate) fn choose(&self, gates: &Gates, choice: &Choice<'_>, now: Time) -> Option<Lease> {
        let group = &mut *lock(&self.group);
        if choice.repeatable {
            group.last_repeatable = now;
        }
        // A trial waits a while for a request that can be repeated.
        let may_try = choice.stay.is_none()
            && (choice.repeatable || now >= group.last_repeatable + TRIAL_EVERY.1);
        let (members, is_call) = (&group.members, choice.tried.is_empty());
        let (mut best, mut trial) = (None, None);
        for index in (0..members.len()).map(|n| (group.turn + n) % members.len()) {
            let member = &members[index];
            let Some(free_at) = (choice.free_at)(member) else { continue };
            let standing = gates.standing(member, is_call, now);
            let tried = choice.tried.iter().filter(|&&key| key == member.key).count();
            if let Standing::Aside { next_trial, has_waited } = standing
                && may_try
                && now >= next_trial.max(free_at)
                && tried == 0
                && (has_waited || !is_call)
            {
                trial = Some(index);
            }
            let in_order = !self.balanced && !standing.is_aside() && free_at <= now;
            let load = if in_order { index } else { member.in_flight.load(Relaxed) as usize };
            let moves = choice.stay.is_some_and(|place| place != member.place);
            // A call that is failing over wants a member that will not fail it again.
            let doubtful = !is_call && self.balanced && standing != Standing::Well;
            let score = (standing.is_aside(), moves, free_at.max(now), tried, doubtful, load);
            if best.is_none_or(|(best, _)| score < best) {
                best = Some((score, index));
            }
        }
        let ((.., tried, _, _), best) = best?;
        // A retry makes a trial only when it has nowhere new to go.
        let trial = trial.filter(|_| is_call || tried > 0);
        let member = members[trial.unwrap_or(best)].clone();
        match trial {
            Some(_) => gates.members.update(member.key, now, |health| health.begin_trial(now)),
            None => group.turn = best + 1,
        }
        member.in_flight.fetch_add(1, Relaxed);
        Some(Lease(member))
    }
}

impl Deref for Lease {
    type Target = Member;

    fn deref(&self) -> &Member {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.in_flight.fetch_sub(1, Relaxed);
    }
}

impl fmt::Debug for Endpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoints").field(&self.name()).finish()
    }
}

/// A list of endpoints that cannot be used. Its message names the entry by its position, and
/// holds no part of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InvalidEndpoints(String);

impl fmt::Display for InvalidEndpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for InvalidEndpoints {}
