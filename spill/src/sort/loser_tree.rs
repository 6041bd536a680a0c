//! Finds the least of k sources again, after one has changed, in log k comparisons.

/// Each inner node holds the source that lost the match there. Node 0 holds the winner.
#[derive(Debug)]
pub(crate) struct LoserTree {
    nodes: Vec<usize>,
}

impl LoserTree {
    /// `sources` is at least one. `precedes` orders two of them.
    pub(crate) fn new(sources: usize, precedes: impl Fn(usize, usize) -> bool) -> Self {
        let mut winners: Vec<usize> = std::iter::repeat_n(0, sources).chain(0..sources).collect();
        let mut nodes = vec![0; sources];
        for node in (1..sources).rev() {
            let (left, right) = (winners[2 * node], winners[2 * node + 1]);
            (winners[node], nodes[node]) =
                if precedes(right, left) { (right, left) } else { (left, right) };
        }
        nodes[0] = winners[1];
        Self { nodes }
    }

    #[inline]
    pub(crate) fn winner(&self) -> usize {
        self.nodes[0]
    }

    /// Plays the winner's matches again, after it has moved on to its next item.
    #[inline]
    pub(crate) fn replay(&mut self, precedes: impl Fn(usize, usize) -> bool) {
        let mut winner = self.winner();
        let mut node = (self.nodes.len() + winner) / 2;
        while node > 0 {
            let opponent = self.nodes[node];
            let loses = precedes(opponent, winner);
            self.nodes[node] = std::hint::select_unpredictable(loses, winner, opponent);
            winner = std::hint::select_unpredictable(loses, opponent, winner);
            node /= 2;
        }
        self.nodes[0] = winner;
    }
}
