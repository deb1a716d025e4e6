//! Multicast groups. Each guest has a share that no other can use up.

use std::collections::HashMap;

use univerbs_device::{Errno, Error, Gid, GuestId, QpId, Result};

use crate::port::{FIRST_MULTICAST_LID, MAX_GROUP_MEMBERS, MAX_GROUPS, MEMBERS_OF_EACH_GUEST};

/// A group's GID and LID.
type Group = (Gid, u16);

#[derive(Default)]
pub struct Groups {
    members: HashMap<Group, Vec<(GuestId, QpId)>>,
    /// How many groups each guest is in.
    joined: HashMap<GuestId, usize>,
}

impl Groups {
    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn members(&self, group: Group) -> Vec<QpId> {
        self.members.get(&group).into_iter().flatten().map(|&(_, qp)| qp).collect()
    }

    fn members_of(&self, group: Group, guest: GuestId) -> usize {
        self.members.get(&group).into_iter().flatten().filter(|member| member.0 == guest).count()
    }

    pub fn attach(&mut self, group @ (gid, lid): Group, guest: GuestId, qp: QpId) -> Result<()> {
        if !(FIRST_MULTICAST_LID..u16::MAX).contains(&lid) {
            let hint = format!("{lid:#x} is no multicast LID: those are 0xc000 to 0xfffe");
            return Err(Error::invalid(hint));
        }
        let (all, own) =
            (self.members.get(&group).map_or(0, Vec::len), self.members_of(group, guest));
        let joined = self.joined.entry(guest).or_default();
        if all >= MAX_GROUP_MEMBERS && own >= MEMBERS_OF_EACH_GUEST {
            let hint = format!("the group {gid} has soft0's limit of {MAX_GROUP_MEMBERS} QPs");
            return Err(Error::new(Errno::ENOMEM, hint));
        } else if own == 0 && *joined == MAX_GROUPS {
            let hint = format!("on soft0 a guest joins at most {MAX_GROUPS} groups");
            return Err(Error::new(Errno::ENOMEM, hint));
        }
        *joined += usize::from(own == 0);
        self.members.entry(group).or_default().push((guest, qp));
        Ok(())
    }

    /// `qp` is a member.
    pub fn detach(&mut self, group: Group, guest: GuestId, qp: QpId) {
        let members = self.members.entry(group).or_default();
        members.retain(|member| member.1 != qp);
        if members.is_empty() {
            self.members.remove(&group);
        }
        if self.members_of(group, guest) == 0 {
            self.joined.entry(guest).and_modify(|joined| *joined -= 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_guest_uses_up_the_groups_of_another_or_shuts_it_out_of_one() {
        let group = |number: usize| (Gid((0xff << 120 | number as u128).to_be_bytes()), 0xc000);
        let (mut groups, greedy, other) = (Groups::default(), GuestId(0), GuestId(1));
        let count = (0..).take_while(|&n| groups.attach(group(n), greedy, QpId(0)).is_ok()).count();
        assert_eq!(count, MAX_GROUPS);
        let more = (1..).take_while(|&n| groups.attach(group(0), greedy, QpId(n)).is_ok()).count();
        assert_eq!(more + 1, MAX_GROUP_MEMBERS);

        groups.attach(group(0), other, QpId(1000)).unwrap();
        groups.attach(group(MAX_GROUPS), other, QpId(1000)).unwrap();
        groups.detach(group(1), greedy, QpId(0));
        groups.attach(group(MAX_GROUPS), greedy, QpId(0)).unwrap();
    }
}
